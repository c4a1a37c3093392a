"""The words of the OpenAPI document. Dialects share most fields, so each is explained once, by name."""

RULES = """\
A body is JSON, sent with `Content-Type: application/json`. Types are not coerced, and a `null` field means \
its default. A field that is unknown, or cannot be honoured, is a 400 that names it.

If the server has a key, send it as `Authorization: Bearer KEY`. Every reply has an `x-request-id` header: \
the request's own, if it sent one. When a client disconnects, its work stops.

A stream is server-sent events that end in `data: [DONE]`. A failure after its start is an event with `error`.

Log-probabilities are the model's own, before penalties, bias and filters, with a floor of -9999."""

ERRORS = {
    400: "A bad field, malformed JSON, a limit, more tokens than the context holds, or a bad checkpoint.",
    401: "The key is missing or wrong.",
    403: "The server was not started to allow this: see `--update-root`, or for joining, `--api-key`.",
    404: "No such model or adapter is served.",
    409: "The stream in `resume` began under another `system_fingerprint`.",
    413: "The body is over `--max-body-size`.",
    429: "Too many calls are waiting: see `Retry-After`.",
    500: "The model gave NaN or Inf, or the server failed and its log says why.",
    503: "The engine has stopped, or no replica or encoder worker can take the work.",
}

_FIELDS = {
    # Which model, and how soon
    "model": "The served name, or an adapter's. It may be left out where only one model is served.",
    "priority": "Lower runs first.",
    "cache_salt": "Share cached prompts and guesses only with requests that have the same salt.",
    "request_id": "Repeated in the reply.",
    # Prompts
    "prompt": "Text or token ids.",
    "CompletionBody.prompt": "Text, token ids, or a list of either.",
    "TokenizeBody.prompt": "Text; or give `messages`.",
    "messages": "A conversation, which goes through the model's chat template.",
    "content": 'Text, or parts such as `{"type": "text", "text": ...}` and '
    '`{"type": "image_url", "image_url": {"url": "data:..."}}`.',
    "add_special_tokens": "Let the tokenizer add its start token to a text.",
    "add_generation_prompt": "Open the assistant's turn. Default: true, unless continuing.",
    "continue_final_message": "Continue the last message instead of starting a new one.",
    "chat_template_kwargs": "Variables for the chat template.",
    "mm_processor_kwargs": "Options of the image processor.",
    "truncate_prompt_tokens": "Keep the last K tokens; -1 keeps as many as fit. Without it nothing is cut.",
    "token_ids": "The prompt.",
    # Sampling
    "sampling_params": "How to sample, and what to score.",
    "n": "Choices for each prompt, which is computed once.",
    "temperature": "0 is greedy.",
    "top_k": "Sample from the K likeliest tokens; 0 and -1 are off.",
    "top_p": "Sample from the likeliest tokens that make up this probability.",
    "min_p": "Leave out tokens less likely than this share of the likeliest.",
    "presence_penalty": "From -2 to 2.",
    "frequency_penalty": "From -2 to 2.",
    "repetition_penalty": "Above 0.",
    "logit_bias": "From token ids to a bias, from -100 to 100.",
    "seed": "With a seed, the same request gets the same reply.",
    "max_tokens": "The most tokens in a choice. Without a default, it may fill the context.",
    "max_completion_tokens": "The same as `max_tokens`, and wins over it.",
    "min_tokens": "Tokens before a choice may stop.",
    "stop": "Strings that end a choice, and are left out of it.",
    "stop_token_ids": "Tokens that end a choice.",
    "ignore_eos": "Go on past the end-of-sequence token.",
    "skip_special_tokens": "Leave special tokens out of the text.",
    # The reply's shape
    "response_format": "Constrain the reply to a JSON object, or to a schema.",
    "ResponseFormat.json_schema": '`{"name": ..., "schema": {...}}`.',
    "structured_outputs": "Constrain the reply by `json`, `json_object`, `regex`, `choice` or `grammar`.",
    "tools": 'Functions that the model may call: `{"type": "function", "function": {name, parameters}}`.',
    "tool_choice": "Whether the model may, must or must not call a tool, or which one.",
    "parallel_tool_calls": "Allow several calls in one reply.",
    "stream": "Reply with server-sent events.",
    "stream_options": "Where a stream reports its usage.",
    "include_usage": "Add a last chunk with no choices, and the usage.",
    "continuous_usage_stats": "Put the running usage in every chunk.",
    "resume": "Go on with a stream that another replica began. A gateway sends this.",
    "echo": "Put the prompt before the text; with `logprobs`, score it too.",
    "return_token_ids": "Add the ids of the prompt and of each choice.",
    "return_tokens_as_token_ids": "Spell scored tokens as `token_id:<n>`.",
    "encoding_format": "`base64` packs arrays of numbers, little-endian.",
    # Scores
    "logprobs": "Score each new token, with this many alternatives.",
    "ChatBody.logprobs": "Score each new token.",
    "top_logprobs": "Add this many of the likeliest tokens at each position.",
    "prompt_logprobs": "Score the prompt, with this many alternatives.",
    "responses": "Texts or id lists to score. A text is tokenised on its own.",
    "candidate_ids": "Add these tokens' scores: one list for all positions, or a list for each position.",
    "return_entropy": "Add the entropy at each position.",
    "ScoringBody.temperature": "Divide the logits by this first.",
    "tokenizer_sha256": "Refuse the request unless this is the tokenizer's fingerprint.",
    "question": "The text after the images.",
    "image_paths": "From each view's name to a file below `--media-root`.",
    "response_ids": "The tokens to score.",
    # Embeddings
    "input": "Text, token ids, or a list of either.",
    "dimensions": "Keep only the first dimensions of each vector.",
    "prompt_name": "Put one of the checkpoint's named prompts before each text.",
    "EmbeddingBody.truncate_prompt_tokens": "Cut each input to K tokens; -1 cuts it to the context.",
    # SGLang's names
    "text": "One prompt or a list; or give `input_ids`.",
    "input_ids": "One prompt or a list, as token ids.",
    "image_data": "An image or a list; with several prompts, one of those for each.",
    "max_new_tokens": "The most tokens in a choice.",
    "min_new_tokens": "The same as `min_tokens`.",
    "sampling_seed": "The same as `seed`.",
    "no_stop_trim": "Keep the stop string or token in the text.",
    "return_logprob": "Add the scores of the prompt and of the output.",
    "logprob_start_len": "The prompt token that the scores start at; -1 is the last.",
    "top_logprobs_num": "Add this many of the likeliest tokens at each position.",
    "return_text_in_logprobs": "Fill in each scored token's text.",
    "SglangBody.lora_path": "An adapter's name.",
    "rid": "Repeated in the reply, as `meta_info.id`.",
    # The tokenizer, and updates
    "return_token_strs": "Add each token's text.",
    "tokens": "Token ids.",
    "lora_name": "What requests give as `model` to use the adapter.",
    "lora_path": "A PEFT LoRA adapter's folder, below `--update-root`.",
    "load_inplace": "Replace an adapter of this name.",
    "model_path": "A checkpoint's folder, below `--update-root`.",
    "weight_version": "What replies will give as `weights_version`. Default: a hash of the weights.",
}


def note_on(body: str, field: str) -> str | None:
    return _FIELDS.get(f"{body}.{field}") or _FIELDS.get(field)
