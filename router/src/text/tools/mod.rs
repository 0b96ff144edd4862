//! Tool calls with any model: a grammar makes it write them, and a parser reads them back.

mod parser;
mod syntax;
#[cfg(test)]
mod tests;

use std::collections::HashSet;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::escaping::Escaper;
use super::grammar::prepare_schema;
use super::{Grammar, Tokenizer};
pub use parser::{CallParser, Piece};
pub use syntax::Syntax;

#[derive(Deserialize)]
#[serde(try_from = "Map<String, Value>")]
pub struct Tool {
    name: String,
    /// In OpenAI's shape, with the client's order of keys, which templates print.
    definition: Value,
}

impl TryFrom<Map<String, Value>> for Tool {
    type Error = &'static str;

    fn try_from(mut tool: Map<String, Value>) -> Result<Self, Self::Error> {
        if tool.get("type").is_none_or(|kind| kind != "function") {
            return Err("a tool's `type` must be \"function\"");
        }
        let function = tool.get_mut("function").and_then(Value::as_object_mut);
        let function = function.ok_or("a tool needs a `function` object")?;
        function.retain(|_, value| !value.is_null());
        if let Some(parameters) = function.shift_remove("arguments") {
            function.entry("parameters").or_insert(parameters);
        }
        let name = function.get("name").and_then(Value::as_str);
        Ok(Self {
            name: name.ok_or("a tool's function needs a `name`")?.to_owned(),
            definition: tool.into(),
        })
    }
}

impl Tool {
    /// Arguments are an object, even where the schema would allow more.
    fn arguments_schema(&self) -> Result<Value, String> {
        let no_parameters = json!({"properties": {}});
        let parameters = self.definition["function"].get("parameters");
        let mut schema = prepare_schema(parameters.cloned().unwrap_or(no_parameters))?;
        match &schema["type"] {
            Value::Null => {}
            Value::Array(kinds) if kinds.contains(&"object".into()) => {}
            kind if kind == "object" => {}
            _ => return Err("the `type` must be `object`".to_owned()),
        }
        schema["type"] = "object".into();
        Ok(schema)
    }
}

pub enum ToolChoice {
    Auto,
    Required,
    Named(String),
}

/// The tools that the model is shown, and what it may do with them.
pub struct Offer {
    tools: Vec<Tool>,
    allows_prose: bool,
    allows_several: bool,
}

impl Offer {
    /// `None` if there are no tools, and no call is demanded.
    pub fn new(
        mut tools: Vec<Tool>,
        choice: ToolChoice,
        parallel: bool,
    ) -> Result<Option<Self>, String> {
        let mut names = HashSet::new();
        if let Some(tool) = tools.iter().find(|tool| !names.insert(&tool.name)) {
            return Err(format!("Two tools have the name {}", tool.name));
        }
        if let ToolChoice::Named(name) = &choice {
            tools.retain(|tool| tool.name == *name);
        }
        match choice {
            ToolChoice::Auto if tools.is_empty() => Ok(None),
            ToolChoice::Required if tools.is_empty() => {
                Err("`tool_choice` is `required`, but there are no `tools`".to_owned())
            }
            ToolChoice::Named(name) if tools.is_empty() => {
                Err(format!("Tool with name {name} not found"))
            }
            choice => Ok(Some(Self {
                tools,
                allows_prose: matches!(choice, ToolChoice::Auto),
                allows_several: parallel && !matches!(choice, ToolChoice::Named(_)),
            })),
        }
    }

    /// Escapes what the model is shown. The names that it may call stay as they are.
    pub(super) fn escape(&mut self, escaper: &mut Escaper) {
        for tool in &mut self.tools {
            escaper.escape_json(&mut tool.definition);
        }
    }

    pub(super) fn definitions(&self) -> Value {
        self.tools
            .iter()
            .map(|tool| tool.definition.clone())
            .collect()
    }

    /// What to tell a model whose template does not say how to call a tool.
    pub(super) fn instruction(&self, syntax: &Syntax) -> String {
        let key = syntax.arguments_key;
        let call = format!(r#"{{"name": <function name>, "{key}": <JSON object>}}"#);
        if self.allows_prose {
            format!("To call a function, answer only with {call}. If none is needed, just answer.")
        } else {
            format!("Answer with a function call, in the form {call}.")
        }
    }

    pub(super) fn parser(&self, syntax: &Syntax) -> CallParser {
        CallParser::new(syntax, self.allows_prose)
    }

    pub(super) fn grammar(
        &self,
        syntax: &Syntax,
        tokenizer: &Tokenizer,
    ) -> Result<Grammar, String> {
        let mut lark = syntax.rules(self.allows_prose, self.allows_several, tokenizer);
        let calls: Vec<_> = (0..self.tools.len())
            .map(|at| format!("call_{at}"))
            .collect();
        lark += &format!("call: {}\n", calls.join(" | "));
        for (tool, rule) in self.tools.iter().zip(calls) {
            let name = Value::from(tool.name.as_str());
            let head = Value::from(format!(r#": {name}, "{}": "#, syntax.arguments_key));
            let schema = (tool.arguments_schema())
                .map_err(|cause| format!("in the parameters of {name}, {cause}"))?;
            lark += &format!("{rule}: {head} %json {schema} \"}}\"\n");
        }
        Ok(Grammar::Lark(lark))
    }
}
