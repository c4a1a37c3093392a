"""Runs llama.cpp's converter on each line of arguments, and answers with a line. It needs its own `gguf`."""

import json
import logging
import sys
import traceback

sys.path[:1] = [f"{sys.argv[1]}/gguf-py", sys.argv[1]]

import convert_hf_to_gguf  # noqa: E402
from conversion import base, gemma, phi, qwen  # noqa: E402

recognise = base.TextModel.get_vocab_base_pre


def any_splitting(model, tokenizer):
    """It knows tokenizers by their hashes, and those of tiny checkpoints are not among them."""
    try:
        return recognise(model, tokenizer)
    except NotImplementedError:
        return "qwen2" if getattr(model, "is_rerank", False) else "gpt-2"


base.TextModel.get_vocab_base_pre = any_splitting
base.TextModel._set_vocab_glm = base.TextModel._set_vocab_gpt2
for needs_sentencepiece in (gemma.GemmaModel, gemma.Gemma2Model, gemma.Gemma4Model, phi.Phi3MiniModel):
    needs_sentencepiece.set_vocab = base.TextModel._set_vocab_gpt2

logging.disable()
answers, sys.stdout = sys.stdout, sys.stderr
for line in sys.stdin:
    sys.argv[1:], failure = json.loads(line), None
    for family in (qwen.Qwen3NextModel, qwen.Qwen3_5TextModel, qwen.Qwen3_5MoeTextModel):
        family.no_mtp = False  # an earlier run's --no-mtp stays on the class
    try:
        convert_hf_to_gguf.main()
    except (Exception, SystemExit):
        failure = traceback.format_exc()
    print(json.dumps(failure), file=answers, flush=True)
