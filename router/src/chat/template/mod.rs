//! What a chat template can do, learned at start-up by rendering made-up conversations.
//!
//! The differences between those renderings give the marks around thoughts, text and calls. So a
//! new model works without code of its own, as long as its template writes what the model does.

mod calls;
mod effort;
mod input;
mod probe;
mod turn;

use std::sync::Arc;

use super::Effort;
use super::syntax::{self, Syntax, Vocabulary};
use crate::text::{Template, Tokenizer};
pub use effort::ReasoningControls;
use input::InputFormat;
use probe::Probe;

pub struct Capabilities {
    pub syntax: Arc<Syntax>,
    pub input: InputFormat,
    pub reasoning: ReasoningControls,
    pub lists_tools: bool,
    /// Whether the call syntax is the model's own, rather than one that the router teaches it.
    pub has_call_syntax: bool,
    pub writes_calls: bool,
    pub writes_results: bool,
    pub has_developer_role: bool,
}

impl Capabilities {
    pub fn of(template: &Template, tokenizer: &Tokenizer) -> Self {
        let vocabulary = Vocabulary(tokenizer);
        let mut probe = Probe::new(template, vocabulary);
        let reasoning = ReasoningControls::of(&probe);
        probe.variables = reasoning.variables(Effort::High);
        let writes_calls = probe.find_call_input();
        probe.find_thought_input();

        let prompt = probe.prompt(&probe.variables).unwrap_or_default();
        let lists_tools = prompt.contains(syntax::Hole::Name.placeholder());
        let is_harmony = ["<|channel|>analysis", "<|channel|>final"]
            .iter()
            .all(|channel| template.source().contains(channel));
        let (syntax, has_call_syntax) = match is_harmony {
            true => (syntax::harmony(vocabulary), true),
            false => turn::derive(&probe, &prompt, &reasoning.variables(Effort::None)),
        };
        probe.find_inline_thoughts(&syntax);
        Self {
            syntax: Arc::new(syntax),
            reasoning,
            lists_tools,
            has_call_syntax,
            writes_calls,
            // A template that prints whatever role it is given does not know the role `tool`.
            writes_results: writes_calls || lists_tools || template.quotes("tool"),
            has_developer_role: template.quotes("developer"),
            input: probe.input,
        }
    }

    /// One line for the start-up log.
    pub fn summary(&self) -> String {
        let show = |pattern: &syntax::Pattern| {
            let text = pattern.to_string().replace('\n', "");
            let text = text.replace(syntax::Hole::Name.placeholder(), "NAME");
            text.replace(syntax::Hole::Word.placeholder(), "N")
                .replace(syntax::Hole::Id.placeholder(), "ID")
        };
        let origin = match (self.has_call_syntax, self.writes_calls) {
            (true, _) => "",
            (false, true) => ", because the template's own syntax is not recognized",
            (false, false) => ", because the template has no syntax of its own",
        };
        let thoughts = (self.syntax.thought.as_ref())
            .map(|marks| format!("; thoughts as {}…{}", show(&marks.open), show(&marks.close)));
        let first = show(&self.syntax.calls.first[0]);
        format!(
            "calls as {}…{origin}{}",
            first.trim(),
            thoughts.unwrap_or_default()
        )
    }
}
