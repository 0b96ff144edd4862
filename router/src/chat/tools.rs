//! A request's tools, and which of them the model may call.

use std::collections::HashSet;

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::grammar::{Budget, Schema};

#[derive(Clone, Deserialize)]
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
        let name = (function.get("name").and_then(Value::as_str)).filter(|name| !name.is_empty());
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

    /// The schema to enforce. A tool without `parameters` takes no arguments.
    pub(super) fn schema(&self, budget: &mut Budget) -> Result<Schema, String> {
        let none = json!({"additionalProperties": false});
        let parameters = self.definition["function"].get("parameters");
        Schema::of_arguments(parameters.unwrap_or(&none), self.is_strict, budget)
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

#[derive(Debug, thiserror::Error)]
pub enum ToolError {
    #[error("Two tools have the name {0}")]
    Duplicate(String),
    #[error("Tool with name {0} not found")]
    Unknown(String),
    #[error("`tool_choice` is `required`, but there are no `tools`")]
    NoTools,
}

/// The tools that the model is shown, and what it may do with them.
pub struct ToolConfig {
    shown: Vec<Tool>,
    /// The names of the tools that it may call, if not all.
    allowed: Option<HashSet<String>>,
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
    ) -> Result<Option<Self>, ToolError> {
        let (allowed, allows_text) = match &choice {
            ToolChoice::None => return Ok(None),
            ToolChoice::Auto => (None, true),
            ToolChoice::Required => (None, false),
            ToolChoice::Named(name) => (Some(std::slice::from_ref(name)), false),
            ToolChoice::Allowed { names, is_required } => (Some(&names[..]), !is_required),
        };
        let mut names = HashSet::new();
        if let Some(tool) = tools.iter().find(|tool| !names.insert(&tool.name)) {
            return Err(ToolError::Duplicate(tool.name.clone()));
        }
        if let Some(name) = allowed.into_iter().flatten().find(|of| !names.contains(of)) {
            return Err(ToolError::Unknown(name.clone()));
        }
        if allowed.map_or(tools.is_empty(), <[_]>::is_empty) {
            return allows_text.then_some(None).ok_or(ToolError::NoTools);
        }
        if let ToolChoice::Named(name) = &choice {
            tools.retain(|tool| tool.name == *name);
        }
        Ok(Some(Self {
            shown: tools,
            allowed: allowed.map(|names| names.iter().cloned().collect()),
            allows_text,
            allows_parallel: parallel && !matches!(choice, ToolChoice::Named(_)),
        }))
    }

    pub(super) fn callable(&self) -> impl Iterator<Item = &Tool> {
        let is_allowed =
            |tool: &&Tool| (self.allowed.as_ref()).is_none_or(|of| of.contains(&tool.name));
        self.shown.iter().filter(is_allowed)
    }

    pub(super) fn definitions(&self) -> Value {
        self.shown.iter().map(|of| of.definition.clone()).collect()
    }
}
