//! Translates a reasoning effort into the variables that a template reads.

use serde_json::{Map, Value, json};
use strum::VariantArray;

use super::probe::Probe;
use crate::chat::Effort;

const SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];
const LEVELS: [&str; 3] = ["reasoning_effort", "thinking_effort", "reasoning_strength"];

#[derive(Default)]
pub struct ReasoningControls {
    /// The variables that turn thinking on and off.
    switches: Vec<&'static str>,
    /// The variable that takes an effort, and the efforts that it accepts.
    level: Option<(&'static str, Vec<Effort>)>,
}

impl ReasoningControls {
    /// A variable counts only if it changes the prompt.
    pub(super) fn of(probe: &Probe) -> Self {
        let prompt = |base: &Map<String, Value>, name: &str, value: Value| {
            let mut variables = base.clone();
            variables.insert(name.to_owned(), value);
            probe.prompt(&variables)
        };
        let mut controls = Self::default();
        let none = Map::new();
        let is_switch = |name: &&str| {
            matches!(
                [true, false].map(|is_on| prompt(&none, name, is_on.into())),
                [Some(on), Some(off)] if on != off
            )
        };
        controls.switches = SWITCHES.into_iter().filter(is_switch).collect();

        let thinking = controls.variables(Effort::High);
        controls.level = LEVELS.into_iter().find_map(|name| {
            // A template that prints any word was trained on the three usual ones.
            let is_known = |effort: &&Effort| {
                matches!(effort, Effort::Low | Effort::Medium | Effort::High)
                    || (json!(effort).as_str()).is_some_and(|word| probe.template.quotes(word))
            };
            let (efforts, prompts): (Vec<_>, Vec<_>) = (Effort::VARIANTS.iter().filter(is_known))
                .filter_map(|&effort| Some((effort, prompt(&thinking, name, json!(effort))?)))
                .unzip();
            (prompts.iter().any(|other| *other != prompts[0])).then_some((name, efforts))
        });
        controls
    }

    pub fn variables(&self, effort: Effort) -> Map<String, Value> {
        let is_on = effort != Effort::None;
        let mut variables = Map::from_iter(
            (self.switches.iter()).map(|&name| (name.to_owned(), Value::from(is_on))),
        );
        if let Some((name, accepted)) = &self.level {
            // The nearest accepted effort wins, and of two the higher. Only `none` gives `none`.
            let candidates = accepted.iter().rev();
            let nearest = (candidates.filter(|&&other| !is_on || other != Effort::None))
                .min_by_key(|&&other| (other as usize).abs_diff(effort as usize));
            variables.insert((*name).to_owned(), json!(nearest));
        }
        variables
    }

    /// The budget that stands in for an effort which the model cannot be told.
    pub fn budget(&self, effort: Effort) -> Option<u32> {
        match effort {
            Effort::None => Some(0),
            _ if self.level.is_some() => None,
            Effort::Minimal => Some(256),
            Effort::Low => Some(1024),
            Effort::Medium => Some(8192),
            Effort::High | Effort::XHigh | Effort::Max => None,
        }
    }
}
