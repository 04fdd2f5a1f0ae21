"""lm-evaluation-harness on kshot. Importing this module registers the model `kshot`; running it is `lm_eval`.

The engine is given the token ids that the harness's `hf` model would read, cut where that model cuts them.
"""

from __future__ import annotations

import json
import logging
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np
import torch

from kshot.engine.decoder import Engine
from kshot.engine.tokens import ID_BYTES, Tokens, common_length, pack_ids, unpack_ids
from kshot.errors import KshotError

try:
    import lm_eval.models  # registers the harness's own models, which it does only while it knows no others
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import model_registry
    from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text
    from tqdm import tqdm
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}: install the extra with pip install 'kshot[harness]'") from error

NEW_TOKENS = 256  # the `hf` model's default
TOP_K = 50  # transformers' default when sampling
NEUTRAL = {"num_beams": 1, "repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_new_tokens": 0, "min_p": 0}


class MarkedTokens(Tokens):
    """Reads a special token's name as that token, as the harness does. Shared text is still tokenised once."""

    def encode(self, texts: Sequence[str], special: bool = True) -> list[bytes]:
        return super().encode(texts, special)

    def framed(self, texts: Sequence[str], frames: Sequence[bool]) -> list[bytes]:
        """Each text's ids, with what the tokeniser adds around them where `frames` says so."""
        closing = pack_ids(self.tokenizer.encode("a"))[len(self._opening + self.plain("a")) :]
        pairs = zip(self._contexts(texts), frames, strict=True)
        return [ids + closing if frame else ids[len(self._opening) :] for ids, frame in pairs]

    def _cuts_at_spaces(self) -> bool:
        added = self._backend.get_added_tokens_decoder().values()
        return not any(t.rstrip or re.search(r"\S ", t.content) for t in added) and super()._cuts_at_spaces()


class KshotLM(TemplateLM):
    """Options named as the `hf` model's mean what they do there. Batch sizes do not apply, and are not used."""

    def __init__(
        self,
        pretrained: str | Engine = "openai-community/gpt2",
        device: str = "auto",
        precision: str = "auto",
        *,
        layers: int | None = None,
        token_budget: int | None = None,
        trust_remote_code: bool = False,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | None = None,
        chat_template_args: dict[str, Any] | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        **unknown: Any,
    ) -> None:
        super().__init__()
        if unknown:
            raise KshotError(f"the model kshot has no option {min(unknown)}: leave it out (for dtype, use precision)")
        if not isinstance(think_end_token, str | None):
            raise KshotError("think_end_token must be text, such as </think>, and not a token id")
        if not isinstance(pretrained, Engine):
            where = "auto" if device == "cuda:0" and not torch.cuda.is_available() else device  # lm_eval's default
            options: dict[str, Any] = {"layers": layers, "token_budget": token_budget}
            pretrained = Engine.load(pretrained, where, precision, trust_remote_code=trust_remote_code, **options)
        self.engine, self._device = pretrained, pretrained.device
        self.max_length = self.engine.context if max_length is None else max_length
        if not 0 < self.max_length <= self.engine.context:
            raise KshotError(f"max_length is {max_length}: choose from 1 to this model's {self.engine.context}")
        self.tokenizer = self.engine.tokens.tokenizer
        if add_bos_token is not None:
            from transformers import AutoTokenizer

            self.tokenizer = AutoTokenizer.from_pretrained(
                self.tokenizer.name_or_path, add_bos_token=add_bos_token, trust_remote_code=trust_remote_code
            )
        self._tokens, self._frames = MarkedTokens(self.tokenizer, self.engine.tokens.size), add_bos_token is not False
        self._prefix, self._think_end, self._chat = prefix_token_id, think_end_token, chat_template_args or {}

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return next(i for i in (self._prefix, self.tokenizer.bos_token_id, self.eot_token_id) if i is not None)

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def get_model_info(self) -> dict[str, Any]:
        """Stored with the harness's results: the precision used, its largest error and the tokens computed."""
        return {"kshot": self.engine.describe()}

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        if not self.tokenizer.chat_template:
            raise KshotError("this model has no chat template: leave out apply_chat_template, or choose a chat model")
        options = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
        try:
            return self.tokenizer.apply_chat_template(chat_history, tokenize=False, **options, **self._chat)
        except jinja2.TemplateError:
            logging.getLogger(__name__).warning("the chat template refused the conversation: dropping its system turn")
            turns = [turn for turn in chat_history if turn["role"] != "system"]
            return self.tokenizer.apply_chat_template(turns, tokenize=False, **options, **self._chat)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **kwargs: Any) -> list[int]:
        (ids,) = (
            self._ids([string]) if add_special_tokens is None else self._tokens.framed([string], [add_special_tokens])
        )
        return unpack_ids(ids).tolist()

    def _ids(self, texts: Sequence[str], start: str | None = None) -> list[bytes]:
        """A text that begins with the start token is given no second one."""
        start = start or self.tokenizer.decode(self.prefix_token_id)
        return self._tokens.framed(texts, [self._frames and not text.startswith(start) for text in texts])

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        pairs = [request.args for request in requests]
        ids = self._ids([text for context, ending in pairs for text in (context.rstrip(), context + ending)])
        split = [self._split(pair, *both) for pair, *both in zip(pairs, ids[::2], ids[1::2], strict=True)]
        return self._loglikelihood_tokens(split, disable_tqdm=disable_tqdm)

    def _split(self, pair: tuple[str, str], context: bytes, whole: bytes) -> tuple[Any, Any, Any]:
        prefix = pack_ids([self.prefix_token_id])
        if not pair[0]:
            context, whole = prefix, prefix + self._tokens.plain(pair[1]).removeprefix(prefix)
        elif pair[1] and len(whole) <= len(context):  # one token spans the join; `hf` fails an assertion
            context = context[: common_length(context, whole) // ID_BYTES * ID_BYTES]
        return pair, unpack_ids(context or prefix), unpack_ids(whole[len(context) :])

    def _loglikelihood_tokens(self, requests: list[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        """Requests with one context are its choices, so those nearly tied are re-scored in fp32."""
        members = defaultdict(list)
        for i, (_, context, ending) in enumerate(requests):
            if len(ending) > self.max_length:
                raise KshotError(f"a continuation has {len(ending)} tokens, past max_length: shorten it")
            members[pack_ids(context[len(ending) - self.max_length - 1 :])].append(i)
        groups = list(members.values())
        lengths = np.ones((len(groups), max(map(len, groups), default=0)))  # in characters, by which acc_norm divides
        for row, group in zip(lengths, groups, strict=True):
            sizes = np.array([max(len(requests[i][0][1].removeprefix(" ")), 1) for i in group])
            row[: len(group)] = sizes / sizes.min()
        with tqdm(total=len(groups), disable=disable_tqdm, desc="Running loglikelihood requests") as bar:
            scores = self.engine.score(
                map(unpack_ids, members),
                [[requests[i][2] for i in group] for group in groups],
                rules=[lambda scores: scores.logprobs / lengths],
                progress=bar.update,
            )
        answers = {
            i: (float(scores.logprobs[row, column]), bool(scores.greedy[row, column]))
            for row, group in enumerate(groups)
            for column, i in enumerate(group)
        }
        return [answers[i] for i in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        windows = [
            (i, lm_eval.utils.make_disjoint_window(window))
            for i, ids in enumerate(self._ids([request.args[0] for request in requests]))
            for window in lm_eval.utils.get_rolling_token_windows(
                unpack_ids(ids).tolist(), self.prefix_token_id, self.max_length, context_len=1
            )
        ]
        with tqdm(total=len(windows), disable=disable_tqdm, desc="Running rolling requests") as bar:
            scores = self.engine.loglikelihood([window for _, window in windows], progress=bar.update)
        return np.bincount(np.array([i for i, _ in windows], int), scores.logprobs, len(requests)).tolist()

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        groups = defaultdict(list)
        for i, request in enumerate(requests):
            groups[repr(request.args[1])].append(i)
        settings = [self._settings(requests[group[0]].args[1]) for group in groups.values()]
        prompts, texts = self._ids([request.args[0] for request in requests], self.tokenizer.bos_token), {}
        with tqdm(total=len(requests), disable=disable_tqdm, desc="Running generate_until requests") as bar:
            for group, options in zip(groups.values(), settings, strict=True):
                cut = [unpack_ids(prompts[i])[options["max_new_tokens"] - self.max_length :] for i in group]
                for i, output in zip(group, self.engine.generate(cut, progress=bar.update, **options), strict=True):
                    text = self.tokenizer.decode(output.tokens, skip_special_tokens=True)
                    texts[i] = postprocess_generated_text(text, options["stop"], self._think_end)
        return [texts[i] for i in range(len(requests))]

    def _settings(self, given: dict[str, Any]) -> dict[str, Any]:
        """`Engine.generate`'s keywords for a request's. Like transformers, it fills in the checkpoint's own."""
        asked = dict(normalize_gen_kwargs(given, NEW_TOKENS))
        stops = handle_stop_sequences(asked.pop("until"), self.tokenizer.decode(self.eot_token_id))
        options = {"stop": [stop for stop in stops if stop], "max_new_tokens": asked.pop("max_gen_toks")}
        if options["max_new_tokens"] >= self.max_length:
            raise KshotError(f"max_gen_toks leaves no room for a prompt: choose less than {self.max_length}")
        if unknown := asked.keys() - {"do_sample", "temperature", "top_k", "top_p", *NEUTRAL}:
            raise KshotError(f"kshot does not generate with {min(unknown)}: leave it out, or use the model hf")
        path = self.engine.files and self.engine.files.folder / "generation_config.json"
        asked = (json.loads(path.read_bytes()) if path and path.is_file() else {}) | {"temperature": 0.0} | asked
        for name, value in NEUTRAL.items():
            if asked.get(name) not in (None, value):
                raise KshotError(
                    f"the task or checkpoint sets {name}, which kshot does not generate with: "
                    f"pass --gen_kwargs {name}={value}, or use the model hf"
                )
        if not (asked["do_sample"] and asked["temperature"]):
            return options
        sampling = {"top_k": asked.get("top_k", TOP_K) or None, "top_p": asked.get("top_p")}
        return options | sampling | {"temperature": asked["temperature"], "seed": torch.initial_seed()}


if "kshot" not in model_registry:  # a release that reads entry points knows it already
    model_registry.register("kshot")(KshotLM)


def main() -> None:
    """The harness's own command line, with `--model kshot` known to it."""
    try:
        cli_evaluate()
    except KshotError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
