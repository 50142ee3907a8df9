"""A language model: prompts go in as text, and the C++ generator does the rest."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from smalti._errors import InvalidInput, Unsupported
from smalti._generation import Generator, GeneratorSizes, Sampling
from smalti.text._models.choice import Choice, Prompt, Wishes
from smalti.text._models.detokenizer import Vocabulary
from smalti.text._models.dispatcher import Dispatcher, Listener
from smalti.text._models.folder import Folder
from smalti.text._models.generation import Generation
from smalti.text._models.grammar import Schema, Tool, compile_grammar, reply_grammar
from smalti.text._models.options import DEFAULT_MOST_TOKENS, ModelOptions
from smalti.text._models.template import ChatTemplate, Message, read_templates
from smalti.text._models.tokenizer import Tokenizer, TooLong
from smalti.text._models.tools import learn_tool_format

_MODELS_OWN = "temperature", "top_k", "top_p", "min_p", "repetition_penalty"
_MOST_SEQUENCES = 1024  # Of any generator


def _stop_tokens(folder: Folder, tokenizer: Tokenizer) -> list[int]:
    """A chat model's files often disagree, one naming the end of a turn and one that of a text."""
    configs = [folder.settings("generation_config.json"), folder.settings("config.json")]
    configs.append(folder.settings("genai_config.json").get("model", {}))
    given = [it.get("eos_token_id") for it in configs]
    given.append(tokenizer.controls.get(tokenizer.named.get("eos_token", "")))
    tokens = {token for it in given for token in (it if isinstance(it, list) else [it])}
    return sorted(it for it in tokens if isinstance(it, int) and 0 <= it < tokenizer.size)


def _sampling_of(folder: Folder) -> Sampling:
    """What generation_config.json says, or else the copy that onnxruntime-genai keeps of it."""
    config = folder.settings("generation_config.json")
    if not config:
        search = folder.settings("genai_config.json").get("search", {})
        config = search if search.get("do_sample") else {}
    return Sampling(**{name: config[name] for name in _MODELS_OWN if config.get(name) is not None})


def _sizes_of(folder: Folder, options: ModelOptions) -> GeneratorSizes:
    """Those that are left out are a saved engine's own."""
    usual = ModelOptions()
    sizes: GeneratorSizes = {}
    if folder.engine:
        for name in GeneratorSizes.__annotations__:
            if getattr(options, name, None) != getattr(usual, name, None):
                raise InvalidInput(
                    f"{folder.engine} is a saved engine, which has its own sizes: leave out "
                    f"--{name.replace('_', '-')}, or name the ONNX file"
                )
    else:
        declared = min(folder.declared_length() or 0, options.cache_tokens or DEFAULT_MOST_TOKENS)
        sizes = {
            "context_length": options.context_length or declared,
            "cache_tokens": options.cache_tokens,
            "fp8_cache": options.fp8_cache,
            "max_sequences": options.max_sequences,
            "max_step_tokens": options.max_step_tokens,
        }
    if options.deterministic:
        if options.max_sequences not in (1, usual.max_sequences):
            raise InvalidInput("--deterministic runs one sequence at a time: drop --max-sequences")
        sizes["max_sequences"] = 1
    return sizes


class Decoder:
    def __init__(self, folder: Folder, options: ModelOptions) -> None:
        sources = read_templates(folder, options.chat_template)
        tokenizer = self._tokenizer = Tokenizer(folder, "".join(sources.values()))
        templates = {key: ChatTemplate(folder.name, it, tokenizer) for key, it in sources.items()}
        self._template = templates.get("default")
        self._tool_template = templates.get("tool_use", self._template)
        self._stop_tokens = _stop_tokens(folder, tokenizer)
        self._tool_format = None
        if self._tool_template:
            self._tool_format = learn_tool_format(self._tool_template, tokenizer, self._stop_tokens)
        self.sampling = _sampling_of(folder)
        """For what a request leaves out."""

        self.engine = folder.engine
        sizes = _sizes_of(folder, options)
        self.most_running = sizes.get("max_sequences", _MOST_SEQUENCES)
        """No more sequences run at once. A saved engine may run fewer."""
        self.generator = Generator(
            folder.engine or folder.onnx,
            device=options.device,
            precision=options.precision,
            threads=options.threads,
            max_waiting=options.max_queue,
            # A prefix from the cache was rounded as the request that left it there had it.
            prefix_caching=not options.deterministic,
            **sizes,
        )
        self.device, self.context_length = self.generator.device, self.generator.context_length
        self.device_failure = self.generator.device_failure
        self.vocabulary = Vocabulary(tokenizer, self.generator.vocabulary_size, self._stop_tokens)
        self._dispatcher = Dispatcher(self.generator)

    @property
    def can_chat(self) -> bool:
        return self._template is not None

    def text_prompt(self, text: str | list[int]) -> Prompt:
        if isinstance(text, list):
            self._tokenizer.check(text, self.context_length)
            return Prompt(tokens=text)
        return Prompt(
            tokens=self._tokenizer.encode(text, framed=True, most=self.context_length).ids
        )

    def chat_prompt(
        self,
        messages: Sequence[Message],
        *,
        variables: dict[str, Any] | None = None,
        schema: Schema | None = None,
        tools: Sequence[Tool] = (),
        must_call: Sequence[Tool] = (),
        parallel_calls: bool = True,
    ) -> Prompt:
        """The reply fits `schema`, or calls `tools`. With `must_call`, it calls some of those."""
        template = self._tool_template if tools else self._template
        if not template:
            raise Unsupported(
                "the model has no chat template: use /v1/completions, or --chat-template"
            )
        form = self._tool_format if tools else None
        if tools and not form:
            raise Unsupported(
                '"tools" is not supported by this model, whose chat template does not write tool '
                "calls with JSON arguments"
            )
        text = template.render(messages, [it.described() for it in tools] or None, variables)
        tokens = self._tokenizer.encode(text, framed=False, most=self.context_length).ids
        callable_tools = must_call or tools
        matcher = None
        if schema is not None or must_call or any(it.strict for it in tools):
            if not self._stop_tokens:
                raise Unsupported("the model has no end token, with which to end a JSON value")
            grammar = reply_grammar(
                self.vocabulary,
                schema,
                form,
                callable_tools,
                must_call=bool(must_call),
                several=parallel_calls,
            )
            matcher = compile_grammar(grammar, self.vocabulary)
        return Prompt(
            tokens=tokens,
            is_chat=True,
            matcher=matcher,
            tool_format=form,
            tool_names=[it.name for it in callable_tools],
            parallel_calls=parallel_calls,
        )

    def generate(self, prompts: Sequence[Prompt], wishes: Wishes, *, streams: bool) -> Generation:
        """Starts a sequence for each prompt, or none. Their seeds count up from the one given."""
        longest = max(len(prompt.tokens) for prompt in prompts)
        if longest + (wishes.max_tokens or 1) > self.context_length:
            raise TooLong(
                f"the prompt has {longest} tokens and the reply may have {wishes.max_tokens or 1}, "
                f"and the model takes {self.context_length} in all"
            )
        if wishes.ignore_eos and any(prompt.matcher for prompt in prompts):
            raise InvalidInput("ignore_eos cannot go with a JSON schema, which the end token ends")
        generation = Generation(self._dispatcher, streams=streams)
        try:
            for index, prompt in enumerate(prompts):
                request = self._submit(index, prompt, wishes)
                generation.choices[request] = Choice(index, prompt, wishes, self.vocabulary)
                matcher = prompt.matcher and prompt.matcher.deep_copy()
                listener = Listener(generation.on_event, generation.on_failure, matcher)
                self._dispatcher.listen(request, listener)
        except BaseException:
            generation.cancel()
            raise
        return generation

    def _submit(self, index: int, prompt: Prompt, wishes: Wishes) -> int:
        sampling = wishes.sampling
        if sampling.seed is not None:
            sampling = dataclasses.replace(sampling, seed=sampling.seed + index)
        return self.generator.submit(
            prompt.tokens,
            sampling,
            max_tokens=wishes.max_tokens,
            stop_tokens=() if wishes.ignore_eos else self._stop_tokens,
            logprobs=wishes.logprobs,
            masked=prompt.matcher is not None,
        )
