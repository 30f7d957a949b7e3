"""Generated tokens as text or as a chat reply, and what ends them."""

from dataclasses import replace

from kimi_k3_vl.chat.events import Text
from kimi_k3_vl.chat.parser import ReplyParser
from kimi_k3_vl.runner.request import NO_TOKEN, Request, Token


def append_token(request: Request, token: Token) -> Token:
    """Adds a token to its request, and returns it with its text and its finish reason."""
    request.append(token.id)
    params, stream = request.params, request.text
    if params.max_tokens == 0:
        return Token(NO_TOKEN, finish_reason="length")
    if token.id in request.end_ids:
        named = token.id in params.stop_token_ids
        token = replace(token, finish_reason="stop", stop_reason=token.id if named else None)
    elif len(request.tokens) >= request.max_len:
        token = replace(token, finish_reason="length")
    if request.reply:
        return _parse(request.reply, token)
    if stream is None:
        return token
    text = ""
    if token.finish_reason != "stop" or params.include_stop_str_in_output:
        text = stream.push(token.id, may_stop=request.num_generated >= params.min_tokens)
    if stream.stops.found is not None:
        return replace(token, text=text, finish_reason="stop", stop_reason=stream.stops.found)
    return replace(token, text=text + stream.flush() if token.finish_reason else text)


def _parse(reply: ReplyParser, token: Token) -> Token:
    """Adds what a token gives to a chat reply, which a stop string may end."""
    before = reply.reasoning_tokens
    events = reply.push(token.id) if token.stop_reason is None else []
    if token.finish_reason or reply.stop_string:
        events += reply.finish()
        reason = reply.finish_reason(token.finish_reason == "length")
        token = replace(
            token, finish_reason=reason, stop_reason=reply.stop_string or token.stop_reason
        )
    text = "".join(event.text for event in events if isinstance(event, Text))
    return replace(token, text=text, events=events, is_reasoning=reply.reasoning_tokens > before)
