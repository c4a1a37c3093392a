"""On-policy distillation on a CPU: a LoRA student learns from a teacher's scores of its own samples.

Needs torch and peft. docs/training.md walks through it.
"""

import argparse
import asyncio
import random

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from truestep import Engine, tokenizer_fingerprint

TOP_K = 128
QUESTIONS = ("What is {}?", "Explain {} to a child.", "Why does {} matter?", "Give one fact about {}.")
TOPICS = (
    "gravity, a volcano, inflation, the Moon, a vaccine, jazz, democracy, a glacier, the internet, sleep, "
    "a compass, chess, a rainbow, DNA, a tax, the Nile, a battery, poetry, a desert, bread, an atom, a bank, "
    "the heart, a map, thunder, a library, steel, a comet, farming, a virus, the tide, a bridge, algebra, "
    "coffee, a forest, a magnet, opera, an engine, the brain, recycling, a telescope, salt, a river, law, "
    "an earthquake, a camera, oxygen, a clock, friendship, a satellite, honey, a pyramid, radio, a whale, "
    "exercise, glass, a robot, the Sun, paper, a hurricane, trade, a fossil, a piano, evolution"
)


def encode_prompts(tokenizer, topics):
    # The template's own system message would be most of each prompt.
    system = {"role": "system", "content": "You are a tutor."}
    chats = [[system, {"role": "user", "content": q.format(topic)}] for topic in topics for q in QUESTIONS]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)


async def roll_out(sampler, teacher, prompt, seed, max_tokens):
    """A fresh sample, with the student's top K at each position, and the teacher's scores of the same ids."""
    reply = await sampler.agenerate(
        prompt, adapter="student", seed=seed, max_tokens=max_tokens, logprobs=TOP_K
    )
    own = reply.choices[0].scores
    [taught] = await teacher.ascore(prompt, [reply.token_ids], candidates=[own.top_ids])
    return prompt, own, taught


def token_kl(own, taught):
    """Reverse KL at each position, unbiased: exact over the top K, and from the sampled token beyond it."""
    top = (np.exp(own.top_logprobs) * (own.top_logprobs - taught.candidate_logprobs)).sum(axis=1)
    beyond = (own.top_ids != own.token_ids[:, None]).all(axis=1)
    return top + beyond * (own.token_logprobs - taught.token_logprobs)


def report(label, rollouts):
    kls = [token_kl(own, taught) for _, own, taught in rollouts]
    tokens = np.concatenate(kls)
    # Tokens of one sample are not independent, so the error is taken over samples.
    error = np.linalg.norm([(kl - tokens.mean()).sum() for kl in kls]) / len(tokens)
    print(f"{label}: KL {tokens.mean():.3f} ± {error:.3f} nats a token, {len(tokens)} tokens", flush=True)


def with_remainder(logprobs):
    """Add a column for all the other tokens together. Without it, leaving the top K would lower the loss."""
    return torch.cat([logprobs, (1 - logprobs.exp().sum(1, keepdim=True)).clamp_min(1e-6).log()], dim=1)


def reverse_kl_loss(student, rollouts):
    inputs = [torch.tensor(prompt + own.token_ids[:-1].tolist()) for prompt, own, _ in rollouts]
    # The last prompt token predicts the first sampled one. Padding comes last, where nothing attends to it.
    wanted = [torch.arange(len(ids)) >= len(r[0]) - 1 for ids, r in zip(inputs, rollouts, strict=True)]
    logits = student(input_ids=pad_sequence(inputs, batch_first=True), use_cache=False).logits
    logprobs = logits[pad_sequence(wanted, batch_first=True)].log_softmax(dim=1)
    top_ids = torch.cat([torch.tensor(own.top_ids) for _, own, _ in rollouts]).long()
    p = with_remainder(logprobs.gather(1, top_ids))
    q = with_remainder(torch.cat([torch.tensor(taught.candidate_logprobs) for _, _, taught in rollouts]))
    return (p.exp() * (p - q)).sum(dim=1).mean()


async def distill(args, sampler, teacher):
    tokenizer = AutoTokenizer.from_pretrained(args.student)
    if tokenizer_fingerprint(tokenizer) != teacher.tokenizer_sha256:
        raise SystemExit("the teacher has another tokenizer, so it would misread the student's token ids")
    topics = TOPICS.split(", ")
    held_out = encode_prompts(tokenizer, topics[: args.held_out_topics]) * 2  # two samples of each
    training = encode_prompts(tokenizer, topics[args.held_out_topics :])

    rng = random.Random(args.seed)
    torch.manual_seed(args.seed)
    base = AutoModelForCausalLM.from_pretrained(args.student, dtype=torch.float32)
    student = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.Adam([p for p in student.parameters() if p.requires_grad], args.learning_rate)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=args.rounds)

    def publish():
        student.save_pretrained(args.output)
        sampler.load_adapter("student", args.output, replace=True)

    async def sample(prompts, first_seed):
        jobs = [roll_out(sampler, teacher, p, i, args.max_tokens) for i, p in enumerate(prompts, first_seed)]
        return await asyncio.gather(*jobs)  # the engines batch whatever arrives together

    publish()  # a new adapter changes nothing, so this measures the base model
    report("held out, before", await sample(held_out, first_seed=0))
    for number in range(1, args.rounds + 1):
        rollouts = await sample(rng.sample(training, args.batch_size), first_seed=rng.getrandbits(32))
        report(f"  round {number}", rollouts)
        reverse_kl_loss(student, rollouts).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        publish()
    report("held out, after", await sample(held_out, first_seed=0))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--output", default="build/student", help="the folder for the adapter")
    parser.add_argument("--rounds", type=int, default=32)
    parser.add_argument("--batch-size", type=int, default=8, help="samples in a round")
    parser.add_argument("--max-tokens", type=int, default=16, help="tokens in a sample")
    parser.add_argument("--held-out-topics", type=int, default=20, help="each makes four prompts")
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(arguments)
    # By default each engine would size its cache as if it had the machine to itself.
    small = {"max_model_len": 256, "kv_cache_tokens": 8192}
    with Engine(args.student, **small) as sampler, Engine(args.teacher, **small) as teacher:
        asyncio.run(distill(args, sampler, teacher))


if __name__ == "__main__":
    main()
