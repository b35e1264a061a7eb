"""A served language model's prompts, from OpenAI's messages."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from raypar.llm.tokenization import ModelTokenizer
from raypar.serve.openai.protocol import ChatCompletionRequest
from raypar.serve.web import Refusal


class ServedTokenizer(ModelTokenizer):
    """A served model's tokenizer and chat template, with the model's limits."""

    def __init__(self, name: str, config: Any, tokenizer: Any, context: int, end_tokens: Collection[int]) -> None:
        super().__init__(name, tokenizer, config.get_text_config().vocab_size, end_tokens)
        self.config = config
        self.context = context

    def chat_prompt(self, request: ChatCompletionRequest) -> tuple[str, list[int]]:
        """Return a chat's text and tokens."""
        if not self.tokenizer.chat_template:
            raise Refusal(400, f"{self.name} has no chat template. Use /v1/completions.", "messages")
        if len(request.messages) >= self.context:
            told = f"There are more messages than this model's context of {self.context:,} has tokens."
            raise Refusal(400, told, "messages", "context_length_exceeded")
        messages = [message.for_template(self.template_mentions("developer")) for message in request.messages]
        tools, variables = request.tools_for_template(), self._template_variables(request)
        text = self.chat(messages, tools, variables, as_text=True)
        if request.may_call_tools and text == self.chat(messages, None, variables, as_text=True):
            told = f"The chat template of {self.name} has no place for tools. Only a required call can be made."
            raise Refusal(400, told, "tools")
        return text, self.chat(messages, tools, variables)

    def _template_variables(self, request: ChatCompletionRequest) -> dict[str, Any]:
        variables = dict(request.chat_template_kwargs)
        effort = request.reasoning_effort
        if effort == "none" and self.template_mentions("enable_thinking"):
            return {"enable_thinking": False} | variables
        if effort and self.template_mentions("reasoning_effort"):
            return {"reasoning_effort": effort} | variables
        if effort not in (None, "none") or (effort and self.template_mentions("<think>")):
            raise Refusal(400, f"The chat template of {self.name} has no such reasoning_effort.", "reasoning_effort")
        return variables
