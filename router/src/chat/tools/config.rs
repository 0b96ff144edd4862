//! A request's tools, and which of them the model may call.

use std::collections::HashSet;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::grammar::prepare_schema;
use crate::text::Escaper;

#[derive(Deserialize)]
#[serde(try_from = "Map<String, Value>")]
pub struct Tool {
    pub(super) name: String,
    /// Whether a schema that cannot be enforced in full is refused.
    is_strict: bool,
    /// Templates print this JSON, so it keeps OpenAI's shape and the client's key order.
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
            is_strict: function.get("strict").is_some_and(|strict| strict == true),
            definition: tool.into(),
        })
    }
}

impl Tool {
    /// A function tool. `parameters` is the JSON Schema of its arguments.
    pub fn new(
        name: String,
        description: Option<String>,
        parameters: Option<Value>,
        is_strict: bool,
    ) -> Self {
        let mut function = json!({"name": name, "description": description.unwrap_or_default()});
        if let Some(parameters) = parameters {
            function["parameters"] = parameters;
        }
        Self {
            name,
            is_strict,
            definition: json!({"type": "function", "function": function}),
        }
    }

    /// The schema to enforce. It allows only objects, even if `parameters` allows other types too.
    pub(super) fn arguments_schema(&self) -> Result<Value, String> {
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

#[derive(PartialEq)]
pub enum ToolChoice {
    None,
    Auto,
    Required,
    Named(String),
    /// The model is shown every tool, which keeps the prompt's prefix, but may call only these.
    Allowed {
        names: Vec<String>,
        is_required: bool,
    },
}

/// The tools that the model is shown, and what it may do with them.
pub struct ToolConfig {
    pub(super) tools: Vec<Tool>,
    /// Whether the model may write text before its calls, or instead of them.
    pub(super) allows_text: bool,
    pub(super) allows_parallel: bool,
}

impl ToolConfig {
    /// Returns `None` if the model is to be shown no tools.
    pub fn new(
        mut tools: Vec<Tool>,
        choice: ToolChoice,
        parallel: bool,
    ) -> Result<Option<Self>, String> {
        if choice == ToolChoice::None {
            return Ok(None);
        }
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
                allows_text: choice == ToolChoice::Auto,
                allows_parallel: parallel && !matches!(choice, ToolChoice::Named(_)),
            })),
        }
    }

    /// Escapes special tokens in the definitions. The names in the grammar stay as they are.
    pub fn escape(&mut self, escaper: &mut Escaper) {
        for tool in &mut self.tools {
            escaper.escape_json(&mut tool.definition);
        }
    }

    pub fn definitions(&self) -> Value {
        self.tools
            .iter()
            .map(|tool| tool.definition.clone())
            .collect()
    }
}
