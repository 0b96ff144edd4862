//! Encodes one choice's chat events as Chat Completions chunks.

use std::mem::take;

use super::choice::{
    CallDelta, ChatLogprobs, ChosenLogprob, ChunkChoice, Delta, FunctionCall, ROLE, ToolCall,
};
use crate::chat::{self, Event};
use crate::generation::Usage;
use crate::http::openai::response::{ChunkEncoder, FinishReason};

/// The field in which the client expects calls.
#[derive(Clone, Copy, PartialEq)]
pub enum CallForm {
    ToolCalls,
    /// The older form, which answers `functions`.
    FunctionCall,
}

pub struct ChatEncoder {
    index: usize,
    /// This is `None` if the model was shown no tools.
    call_form: Option<CallForm>,
    /// The first chunk takes this.
    role: Option<&'static str>,
    /// The log-probabilities of the tokens since the last chunk, if the client wants them.
    logprobs: Option<ChatLogprobs>,
    num_calls: usize,
}

impl ChatEncoder {
    pub fn new(index: usize, has_logprobs: bool, call_form: Option<CallForm>) -> Self {
        Self {
            index,
            call_form,
            role: Some(ROLE),
            logprobs: has_logprobs.then(ChatLogprobs::default),
            num_calls: 0,
        }
    }

    /// A first chunk that has only the role.
    pub fn role_chunk(&mut self) -> ChunkChoice {
        self.chunk(Delta::default(), None)
    }

    fn chunk(&mut self, mut delta: Delta, mut finish_reason: Option<FinishReason>) -> ChunkChoice {
        delta.role = self.role.take();
        // Clients concatenate `content`, so it is a string unless the message may be calls alone.
        if self.call_form.is_none() || (finish_reason.is_some() && self.num_calls == 0) {
            delta.content.get_or_insert_default();
        }
        if self.call_form == Some(CallForm::FunctionCall) {
            delta.function_call = delta.tool_calls.pop().map(|only| only.call.function);
            if finish_reason == Some(FinishReason::ToolCalls) {
                finish_reason = Some(FinishReason::FunctionCall);
            }
        }
        ChunkChoice {
            index: self.index,
            delta,
            logprobs: self.logprobs.as_mut().map(take),
            finish_reason,
        }
    }

    fn call_delta(&self, id: Option<String>, name: Option<String>, arguments: String) -> CallDelta {
        CallDelta {
            index: self.num_calls - 1,
            call: ToolCall {
                id,
                r#type: "function",
                function: FunctionCall { name, arguments },
            },
        }
    }
}

impl ChunkEncoder for ChatEncoder {
    type Input = Vec<Event>;
    type Choice = ChunkChoice;

    const REPORTS_USAGE: bool = false;

    fn encode(&mut self, events: Vec<Event>) -> Option<(ChunkChoice, Option<Usage>)> {
        let (mut delta, mut end) = (Delta::default(), None);
        for event in events {
            match event {
                Event::Token { token, top_tokens } => {
                    // A special token has no text, but in a chat without tools it gets a chunk.
                    if token.special && self.call_form.is_none() {
                        delta.content.get_or_insert_default();
                    }
                    if let Some(logprobs) = &mut self.logprobs {
                        logprobs
                            .content
                            .push(ChosenLogprob::new(&token, &top_tokens));
                    }
                }
                Event::Reasoning(text) => *delta.reasoning_content.get_or_insert_default() += &text,
                Event::Text(text) => *delta.content.get_or_insert_default() += &text,
                Event::ToolCallStart { id, name } => {
                    self.num_calls += 1;
                    let call = self.call_delta(Some(id), Some(name), String::new());
                    delta.tool_calls.push(call);
                }
                Event::ToolCallArguments(json) => match delta.tool_calls.last_mut() {
                    Some(last) => last.call.function.arguments += &json,
                    None => delta.tool_calls.push(self.call_delta(None, None, json)),
                },
                Event::End {
                    reason,
                    mut usage,
                    reasoning_tokens,
                    ..
                } => {
                    usage.reasoning_tokens = reasoning_tokens;
                    end = Some((reason.into(), usage));
                }
            }
        }
        let has_text = delta.content.is_some() || delta.reasoning_content.is_some();
        if !has_text && delta.tool_calls.is_empty() && end.is_none() {
            return None;
        }
        let (finish_reason, usage) = end.unzip();
        Some((self.chunk(delta, finish_reason), usage))
    }
}

impl From<chat::FinishReason> for FinishReason {
    fn from(reason: chat::FinishReason) -> Self {
        match reason {
            chat::FinishReason::EosToken | chat::FinishReason::StopSequence => Self::Stop,
            chat::FinishReason::Length => Self::Length,
            chat::FinishReason::ToolCalls => Self::ToolCalls,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::http::openai::chat::choice::ChatChoice;
    use crate::http::openai::response::ResponseMetadata;

    #[test]
    fn a_thought_is_apart_from_the_content_and_has_its_own_count() {
        let end = Event::End {
            reason: chat::FinishReason::EosToken,
            usage: Usage::default(),
            reasoning_tokens: 2,
            stop_sequence: None,
        };
        let thought = |text: &str| Event::Reasoning(text.to_owned());
        let steps = [
            vec![thought("H")],
            vec![thought("m"), Event::Text("Hi".into()), end],
        ];
        let mut encoder = ChatEncoder::new(0, false, Some(CallForm::ToolCalls));
        let (chunks, usages): (Vec<_>, Vec<_>) = steps
            .map(|events| encoder.encode(events).unwrap())
            .into_iter()
            .unzip();
        assert_eq!(
            json!(chunks[0].delta),
            json!({"role": "assistant", "reasoning_content": "H"})
        );

        let (choice, usages) = (ChatChoice::from_iter(chunks), [usages[1].unwrap()]);
        let whole = json!(ResponseMetadata::new("", "", "").wrap(vec![choice], Some(&usages)));
        let message = json!({"role": "assistant", "content": "Hi", "reasoning_content": "Hm"});
        assert_eq!(whole["choices"][0]["message"], message);
        assert_eq!(
            whole["usage"]["completion_tokens_details"]["reasoning_tokens"],
            2
        );
    }
}
