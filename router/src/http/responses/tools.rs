//! The tools of a Responses request. To the model each is a function with a name of its own.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::custom_input::ARGUMENT;
use crate::chat;
use crate::error::{RequestError, check_length};
use crate::http::unknown_fields::log_once;

/// A namespace's name is limited because each of its tools repeats it.
const MAX_NAMESPACE_BYTES: usize = 256;

#[derive(Deserialize, Serialize, ToSchema)]
pub struct ResponsesTool {
    /// `function`, `custom` or `namespace`. Any other is a hosted tool, and is left out.
    r#type: String,
    name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    description: Option<String>,
    /// The JSON Schema of a function's arguments.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    parameters: Option<Map<String, Value>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    strict: Option<bool>,
    /// What a custom tool's input looks like.
    #[serde(skip_serializing_if = "Option::is_none")]
    format: Option<CustomFormat>,
    /// A namespace's functions and custom tools.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<Object>>)]
    tools: Option<Vec<ResponsesTool>>,
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum CustomFormat {
    Text,
    Grammar {
        syntax: GrammarSyntax,
        definition: String,
    },
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum GrammarSyntax {
    /// The model is shown the grammar, but not held to it.
    Lark,
    Regex,
}

/// The tool that one of the model's functions stands for.
#[derive(Clone)]
pub struct Origin {
    pub name: String,
    pub namespace: Option<String>,
    pub is_custom: bool,
}

/// The origins by the functions' names.
pub type Origins = HashMap<String, Origin>;

/// Hosted tools run on OpenAI's servers. Codex always sends one, so they cannot be refused.
pub fn leave_out_hosted(mut tools: Vec<ResponsesTool>) -> Vec<ResponsesTool> {
    tools.retain(|tool| {
        let is_local = matches!(tool.r#type.as_str(), "function" | "custom" | "namespace");
        if !is_local {
            log_once(super::PATH, "the tool type", &tool.r#type);
        }
        is_local
    });
    tools
}

/// The name that the model knows a tool by.
pub fn flat_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        None | Some("") => name.to_owned(),
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
    }
}

pub fn flatten(tools: Vec<ResponsesTool>) -> Result<(Vec<chat::Tool>, Origins), RequestError> {
    let (mut functions, mut origins) = (Vec::new(), Origins::new());
    for mut tool in tools {
        if tool.r#type != "namespace" {
            functions.push(tool.into_function(None, &mut origins)?);
            continue;
        }
        let namespace = tool.take_name()?;
        check_length("tools.name", &namespace, MAX_NAMESPACE_BYTES)?;
        for mut member in tool.tools.into_iter().flatten() {
            // The model reads the namespace's description once, with its first tool.
            member.description = paragraphs(tool.description.take(), member.description);
            functions.push(member.into_function(Some(&namespace), &mut origins)?);
        }
    }
    Ok((functions, origins))
}

fn paragraphs(first: Option<String>, second: Option<String>) -> Option<String> {
    (first.into_iter().chain(second))
        .filter(|text| !text.is_empty())
        .reduce(|first, second| format!("{first}\n\n{second}"))
}

impl ResponsesTool {
    fn take_name(&mut self) -> Result<String, RequestError> {
        let missing = || format!("A tool of type `{}` needs a `name`", self.r#type);
        (self.name.take()).ok_or_else(|| RequestError::Tool(missing()))
    }

    fn into_function(
        mut self,
        namespace: Option<&str>,
        origins: &mut Origins,
    ) -> Result<chat::Tool, RequestError> {
        let origin = Origin {
            name: self.take_name()?,
            namespace: namespace.map(str::to_owned),
            is_custom: self.r#type == "custom",
        };
        let name = flat_name(namespace, &origin.name);
        origins.insert(name.clone(), origin);
        match self.r#type.as_str() {
            "function" => Ok(chat::Tool::new(
                name,
                self.description,
                self.parameters.map(Value::from),
                self.strict == Some(true),
            )),
            "custom" => Ok(custom_function(name, self.description, self.format)),
            _ => Err(RequestError::Tool(format!(
                "The tool {name} is in a namespace, so its `type` must be `function` or `custom`"
            ))),
        }
    }
}

/// A custom tool takes free text, which the model writes as a function's only argument.
fn custom_function(
    name: String,
    mut description: Option<String>,
    format: Option<CustomFormat>,
) -> chat::Tool {
    let mut argument = json!({"type": "string"});
    if let Some(CustomFormat::Grammar { syntax, definition }) = format {
        let kind = match syntax {
            GrammarSyntax::Lark => "Lark grammar",
            GrammarSyntax::Regex => {
                argument["pattern"] = format!("^(?:{definition})$").into();
                "regular expression"
            }
        };
        let rule = format!("`{ARGUMENT}` must match this {kind}:\n{definition}");
        description = paragraphs(description, Some(rule));
    }
    let parameters = json!({
        "type": "object",
        "properties": {ARGUMENT: argument},
        "required": [ARGUMENT],
        "additionalProperties": false,
    });
    chat::Tool::new(name, description, Some(parameters), false)
}
