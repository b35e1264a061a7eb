"""A served language model's prompts, from OpenAI's messages."""

from __future__ import annotations

from typing import Any

from raypar.llm.tokenization import ChatPrompt, ModelTokenizer
from raypar.llm.turns import ModelFacts
from raypar.serve.openai.protocol import ChatCompletionRequest
from raypar.serve.web import Refusal


class ServedTokenizer(ModelTokenizer):
    """A served model's tokenizer and chat template, with the model's limits."""

    def __init__(self, name: str, text: ModelTokenizer, config: Any, facts: ModelFacts) -> None:
        super().__init__(name, text.tokenizer, facts.vocabulary, facts.end_tokens, text.processor)
        self.config = config
        self.facts = facts
        self.context = facts.capacity

    def chat_prompt(self, request: ChatCompletionRequest) -> ChatPrompt:
        if not self.tokenizer.chat_template:
            raise Refusal(400, f"{self.name} has no chat template. Use /v1/completions.", "messages")
        if len(request.messages) >= self.context:
            told = f"There are more messages than this model's context of {self.context:,} has tokens."
            raise Refusal(400, told, "messages", "context_length_exceeded")
        messages = [message.for_template(self.template_mentions("developer")) for message in request.messages]
        tools, variables = request.tools_for_template(), self._template_variables(request)
        prompt = self.chat(messages, tools, variables)
        if request.may_call_tools and prompt.text == self.chat(messages, None, variables).text:
            told = f"The chat template of {self.name} has no place for tools. Only a required call can be made."
            raise Refusal(400, told, "tools")
        return prompt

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
