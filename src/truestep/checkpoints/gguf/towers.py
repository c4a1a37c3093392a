"""Vision towers, which llama.cpp keeps in an `mmproj` file of their own."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np

from truestep.checkpoints.gguf.architecture import Keys, Settings
from truestep.checkpoints.gguf.file import GgufFile
from truestep.checkpoints.gguf.tensors import computed, join_rows
from truestep.checkpoints.tensors import StoredTensor
from truestep.errors import CheckpointError

LAYER_MODULE = re.compile(r"v\.blk\.(?P<layer>\d{1,6})\.(?P<module>\w+)")
SOUND = ("a.", "mm.a.")  # a sound tower and its connector, which may share the file


class Projector:
    """One `clip.projector_type`: a tower and its connector, in transformers' terms."""

    tokens: ClassVar[Mapping[str, str]]  # a field of the config -> the token whose id it holds
    modules: Mapping[str, str]
    layer_modules: ClassVar[Mapping[str, str]]
    layer_prefix: str
    text_prefix = "model.language_model."

    def __init__(self, file: GgufFile) -> None:
        self.keys = keys = Keys(file, "clip.vision.")
        self.stored = dict(file.tensors)
        self.width, self.patch = keys.size("embedding_length"), keys.size("patch_size")
        self._swapped = False
        self.read_layer_sizes()

    def read_layer_sizes(self) -> None:
        keys = self.keys
        self.heads, self.layers = (
            keys.size("attention.head_count"),
            keys.size("block_count", most=len(self.stored)),
        )
        # Older files have each MLP's two matrices under the other's name. Their outputs tell.
        up, down = (self.tensor(f"v.blk.0.ffn_{part}.weight").shape[0] for part in ("up", "down"))
        self._swapped = up == self.width != down
        self.inner = down if self._swapped else up

    def settings(self, text: Settings, text_keys: Keys) -> Settings:
        """As in config.json, around the text model's."""
        raise NotImplementedError

    def processor(self) -> Settings:
        """As in preprocessor_config.json."""
        for key in ("image_mean", "image_std"):
            values = self.keys.get(key)
            if not (isinstance(values, list) and len(values) == 3 and all(type(x) is float for x in values)):
                raise self.keys.unsupported(key)
        return {key: self.keys.get(key) for key in ("image_mean", "image_std")}

    def tensor(self, name: str) -> StoredTensor:
        if name not in self.stored:
            raise CheckpointError(f"{name} is missing from {self.keys.file.name}")
        return self.stored[name]

    def tensors(self) -> Iterator[tuple[str, StoredTensor]]:
        swaps = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"} if self._swapped else {}
        for name, tensor in self.stored.items():
            module, _, kind = name.rpartition(".")
            if (inner := LAYER_MODULE.fullmatch(module)) and inner["module"] in self.layer_modules:
                own = self.layer_modules[swaps.get(inner["module"], inner["module"])]
                yield f"{self.layer_prefix}.{inner['layer']}.{own}.{kind}", tensor
            else:
                yield f"{self.modules.get(module, module)}.{kind}", tensor


class Idefics3Projector(Projector):
    tokens: ClassVar = {"image_token_id": "<image>"}
    modules: Mapping[str, str] = {
        "v.patch_embd": "model.vision_model.embeddings.patch_embedding",
        "v.position_embd": "model.vision_model.embeddings.position_embedding",
        "v.post_ln": "model.vision_model.post_layernorm",
        "mm.model.fc": "model.connector.modality_projection.proj",
    }
    layer_modules: ClassVar = {
        **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")},
        "ln1": "layer_norm1",
        "ln2": "layer_norm2",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
    }
    layer_prefix, text_prefix = "model.vision_model.encoder.layers", "model.text_model."

    def siglip(self) -> Settings:
        return {
            "hidden_size": self.width,
            "intermediate_size": self.inner,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "image_size": self.keys.size("image_size"),
            "patch_size": self.patch,
            "layer_norm_eps": self.keys.number("attention.layer_norm_epsilon", 1e-6),
        }

    def settings(self, text: Settings, text_keys: Keys) -> Settings:
        scale = self.keys.size("projector.scale_factor", 2)
        return {
            "text_config": text,
            "vision_config": self.siglip(),
            "scale_factor": scale,
            "pad_token_id": None,
        }

    def processor(self) -> Settings:
        tile = self.keys.size("image_size")
        longest = self.keys.size("preproc_image_size", 4 * tile)
        return super().processor() | {
            "size": {"longest_edge": longest},
            "max_image_size": {"longest_edge": tile},
        }


class Gemma3Projector(Idefics3Projector):
    tokens: ClassVar = {
        "image_token_index": "<image_soft_token>",
        "boi_token_index": "<start_of_image>",
        "eoi_token_index": "<end_of_image>",
    }
    modules: Mapping[str, str] = {
        "v.patch_embd": "model.vision_tower.embeddings.patch_embedding",
        "v.position_embd": "model.vision_tower.embeddings.position_embedding",
        "v.post_ln": "model.vision_tower.post_layernorm",
        "mm.soft_emb_norm": "model.multi_modal_projector.mm_soft_emb_norm",
        "mm.input_projection": "model.multi_modal_projector.mm_input_projection",
    }
    layer_prefix, text_prefix = "model.vision_tower.encoder.layers", "model.language_model."

    def __init__(self, file: GgufFile) -> None:
        super().__init__(file)
        norm = self.tensor("mm.soft_emb_norm.weight")  # the file has added the one
        self.stored["mm.soft_emb_norm.weight"] = computed(norm, norm.shape, lambda: norm.read() - 1)

    def settings(self, text: Settings, text_keys: Keys) -> Settings:
        side = self.keys.size("image_size") // self.patch // self.keys.size("projector.scale_factor", 4)
        return {"text_config": text, "vision_config": self.siglip(), "mm_tokens_per_image": side**2}

    def processor(self) -> Settings:
        size = dict.fromkeys(("height", "width"), self.keys.size("image_size"))
        return Projector.processor(self) | {"size": size}


class Gemma4Projector(Projector):
    tokens: ClassVar = {"image_token_id": "<|image|>", "boi_token_id": "<|image>", "eoi_token_id": "<image|>"}
    modules: Mapping[str, str] = {
        "v": "model.vision_tower",  # std_bias and std_scale
        "v.patch_embd": "model.vision_tower.patch_embedder.input_proj",
        "mm.input_projection": "model.embed_vision.embedding_projection",
    }
    layer_modules: ClassVar = {
        **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
        **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
        **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
        "attn_out": "self_attn.o_proj",
        "ln1": "input_layernorm",
        "attn_post_norm": "post_attention_layernorm",
        "ln2": "pre_feedforward_layernorm",
        "ffn_post_norm": "post_feedforward_layernorm",
    }
    layer_prefix = "model.vision_tower.encoder.layers"

    def __init__(self, file: GgufFile) -> None:
        super().__init__(file)
        self.stored = {name: x for name, x in self.stored.items() if not name.startswith(SOUND)}
        self.merge = self.keys.size("projector.scale_factor", 3)
        # The converter made a convolution's kernel of it, with the channels first.
        kernel, shape = self.tensor("v.patch_embd.weight"), (self.width, 3 * self.patch**2)
        kernel.require_shape(self.width, 3, self.patch, self.patch)
        self.stored["v.patch_embd.weight"] = computed(
            kernel, shape, lambda: np.moveaxis(kernel.read(), 1, -1).reshape(shape)
        )

    def settings(self, text: Settings, text_keys: Keys) -> Settings:
        head_dim = self.tensor("v.blk.0.attn_q_norm.weight").shape[0]
        positions = self.tensor("v.position_embd.weight")
        vision = {
            "hidden_size": self.width,
            "intermediate_size": self.inner,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.tensor("v.blk.0.attn_k.weight").shape[0] // head_dim,
            "head_dim": head_dim,
            "patch_size": self.patch,
            "pooling_kernel_size": self.merge,
            "position_embedding_size": math.prod(positions.shape) // (2 * self.width),
            "rms_norm_eps": self.keys.number("attention.layer_norm_epsilon", 1e-6),
            "standardize": "v.std_scale" in self.stored,
            "use_clipped_linears": "v.blk.0.attn_q.input_min" in self.stored,
        }
        # No key says so, but an image's tokens see each other both ways in all but the E sizes.
        both_ways = None if text["hidden_size_per_layer_input"] else "vision"
        return {"text_config": text | {"use_bidirectional_attention": both_ways}, "vision_config": vision}

    def processor(self) -> Settings:
        return {"patch_size": self.patch, "pooling_kernel_size": self.merge}

    def tensors(self) -> Iterator[tuple[str, StoredTensor]]:
        for name, tensor in super().tensors():
            if name == "v.position_embd.weight":
                yield "model.vision_tower.patch_embedder.position_embedding_table", tensor
            elif name.startswith(self.layer_prefix) and name.endswith("_proj.weight"):
                yield name.removesuffix("weight") + "linear.weight", tensor
            elif name.endswith(("_min", "_max")):  # GGUF has no tensors without dimensions
                tensor.require_shape(1)
                yield name, replace(tensor, shape=())
            else:
                yield name, tensor


class Gemma4UnifiedProjector(Projector):
    tokens: ClassVar = Gemma4Projector.tokens
    modules: Mapping[str, str] = {
        "v.patch_norm.1": "model.vision_embedder.patch_ln1",
        "v.patch_embd": "model.vision_embedder.patch_dense",
        "v.patch_norm.2": "model.vision_embedder.patch_ln2",
        "v.patch_norm.3": "model.vision_embedder.pos_norm",
        "mm.input_projection": "model.embed_vision.embedding_projection",
    }
    layer_modules: ClassVar = {}

    def __init__(self, file: GgufFile) -> None:
        super().__init__(file)
        self.stored = {name: x for name, x in self.stored.items() if not name.startswith(SOUND)}
        self.merge = self.keys.size("projector.scale_factor", 3)
        self._put_channels_last("v.patch_embd.weight", self.width)
        self._put_channels_last("v.patch_norm.1.weight")
        self._put_channels_last("v.patch_norm.1.bias")
        self._table = self.tensor("v.position_embd.weight")  # [column or row, index, width]
        self._places = math.prod(self._table.shape) // (2 * self.width)
        self._table.require_shape(2, self._places, self.width)
        del self.stored["v.position_embd.weight"]

    def read_layer_sizes(self) -> None:
        """It has no layers."""

    def settings(self, text: Settings, text_keys: Keys) -> Settings:
        vision = self.processor() | {
            "mm_embed_dim": self.width,
            "output_proj_dims": self.width,
            "mm_posemb_size": self._places,
            "rms_norm_eps": self.keys.number("attention.layer_norm_epsilon", 1e-6),
        }
        own = {"model_type": "gemma4_unified_text", "use_bidirectional_attention": "vision"}
        return {"text_config": text | own, "vision_config": vision}

    def processor(self) -> Settings:
        return {"patch_size": self.patch, "pooling_kernel_size": self.merge}

    def tensors(self) -> Iterator[tuple[str, StoredTensor]]:
        yield from super().tensors()
        table, shape = self._table, (self._places, 2, self.width)
        yield (
            "model.vision_embedder.pos_embedding",
            computed(table, shape, lambda: table.read().swapaxes(0, 1)),
        )

    def _put_channels_last(self, name: str, *outputs: int) -> None:
        tensor = self.tensor(name)
        tensor.require_shape(*outputs, 3 * (self.patch * self.merge) ** 2)
        self.stored[name] = computed(
            tensor,
            tensor.shape,
            lambda: tensor.read().reshape(*outputs, 3, -1).swapaxes(-1, -2).reshape(tensor.shape),
        )


class Qwen2Projector(Projector):
    tokens: ClassVar = {
        "image_token_id": "<|image_pad|>",
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
    }
    modules: Mapping[str, str] = {
        "v.patch_embd": "model.visual.patch_embed.proj",
        "v.post_ln": "model.visual.merger.ln_q",
        **{f"mm.{index}": f"model.visual.merger.mlp.{index}" for index in (0, 2)},
    }
    layer_modules: ClassVar[Mapping[str, str]] = {
        "attn_qkv": "attn.qkv",
        "attn_out": "attn.proj",
        "ln1": "norm1",
        "ln2": "norm2",
        "ffn_up": "mlp.fc1",
        "ffn_down": "mlp.fc2",
    }
    layer_prefix = "model.visual.blocks"
    token_range = (4, 16384)  # for one image, as in Qwen's own checkpoints

    def __init__(self, file: GgufFile) -> None:
        super().__init__(file)
        self.merge = self.keys.size("spatial_merge_size", 2)
        # A patch spans two frames, and the file has a kernel for each.
        frames = [self.tensor("v.patch_embd.weight"), self.tensor("v.patch_embd.weight.1")]
        for frame in frames:
            frame.require_shape(self.width, 3, self.patch, self.patch)
        shape = (self.width, 3, 2, self.patch, self.patch)
        del self.stored["v.patch_embd.weight.1"]
        self.stored["v.patch_embd.weight"] = computed(
            frames[0], shape, lambda: np.stack([frame.read() for frame in frames], axis=2)
        )
        for layer in range(self.layers):
            for kind in ("weight", "bias"):
                self._join(
                    [f"v.blk.{layer}.attn_{part}.{kind}" for part in "qkv"], f"v.blk.{layer}.attn_qkv.{kind}"
                )

    def settings(self, text: Settings, text_keys: Keys) -> Settings:
        rope = text["rope_parameters"] | {"mrope_section": text_keys.numbers("rope.dimension_sections", 3)}
        vision = {"depth": self.layers, "num_heads": self.heads, "patch_size": self.patch}
        vision |= {"spatial_merge_size": self.merge, **self.sizes(text["hidden_size"])}
        return {"text_config": text | {"rope_parameters": rope}, "vision_config": vision}

    def sizes(self, outputs: int) -> Settings:
        return {"embed_dim": self.width, "mlp_ratio": self.inner // self.width, "hidden_size": outputs}

    def processor(self) -> Settings:
        least, most = (count * (self.patch * self.merge) ** 2 for count in self.token_range)
        size = {
            "shortest_edge": self.keys.size("image_min_pixels", least),
            "longest_edge": self.keys.size("image_max_pixels", most),
        }
        return super().processor() | {"patch_size": self.patch, "merge_size": self.merge, "size": size}

    def _join(self, names: Sequence[str], joined: str) -> None:
        if all(name in self.stored for name in names):
            self.stored[joined] = join_rows([self.stored.pop(name) for name in names])


class Qwen25Projector(Qwen2Projector):
    layer_modules: ClassVar = {
        **Qwen2Projector.layer_modules,
        **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    }

    def sizes(self, outputs: int) -> Settings:
        period = self.keys.size("n_wa_pattern")
        return {
            "hidden_size": self.width,
            "intermediate_size": self.inner,
            "out_hidden_size": outputs,
            "window_size": self.keys.size("window_size", 112),
            "fullatt_block_indexes": list(range(period - 1, self.layers, period)),
        }


class Qwen3Projector(Qwen2Projector):
    layer_modules: ClassVar = {
        **Qwen2Projector.layer_modules,
        "ffn_up": "mlp.linear_fc1",
        "ffn_down": "mlp.linear_fc2",
    }
    token_range = (64, 16384)

    def __init__(self, file: GgufFile) -> None:
        super().__init__(file)
        self.tapped = [
            index for index in range(self.layers) if f"v.deepstack.{index}.fc1.weight" in self.stored
        ]
        merger = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
        self.modules = {
            "v.patch_embd": "model.visual.patch_embed.proj",
            "v.position_embd": "model.visual.pos_embed",
            "v.post_ln": "model.visual.merger.norm",
            "mm.0": "model.visual.merger.linear_fc1",
            "mm.2": "model.visual.merger.linear_fc2",
            **{
                f"v.deepstack.{layer}.{part}": f"model.visual.deepstack_merger_list.{level}.{merger[part]}"
                for level, layer in enumerate(self.tapped)
                for part in merger
            },
        }

    def sizes(self, outputs: int) -> Settings:
        return {
            "hidden_size": self.width,
            "intermediate_size": self.inner,
            "out_hidden_size": outputs,
            "num_position_embeddings": self.tensor("v.position_embd.weight").shape[0],
            "deepstack_visual_indexes": self.tapped,
        }


PROJECTORS: dict[str, type[Projector]] = {
    "idefics3": Idefics3Projector,
    "gemma3": Gemma3Projector,
    "gemma4v": Gemma4Projector,
    "gemma4uv": Gemma4UnifiedProjector,
    "qwen2vl_merger": Qwen2Projector,
    "qwen2.5vl_merger": Qwen25Projector,
    "qwen3vl_merger": Qwen3Projector,
}
