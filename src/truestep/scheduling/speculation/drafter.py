"""What a source of guesses provides."""

from truestep.scheduling.sequence import Sequence


class Drafter:
    """This one never guesses."""

    def propose(self, rooms: dict[Sequence, int], rows: int) -> list[list[int]]:
        """Guesses for each sequence, no more than its room, to add to a step that has `rows` already."""
        return [[] for _ in rooms]

    def retain(self, running: list[Sequence]) -> None:
        """Let go of all other sequences."""

    def forget_all(self) -> None:
        """Drop whatever is kept from earlier sequences."""
