//! The `tool_choice` of a Responses request.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::tools::flat_name;
use crate::chat;

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(
    untagged,
    expecting = "expected `none`, `auto`, `required`, or an object of type `function`, `custom` \
                 or `allowed_tools`; hosted tools cannot be called"
)]
pub enum ResponsesToolChoice {
    Mode(ToolChoiceMode),
    Tools(ChosenTools),
}

#[derive(PartialEq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ToolChoiceMode {
    None,
    Auto,
    Required,
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ChosenTools {
    Function(ToolName),
    Custom(ToolName),
    AllowedTools {
        mode: ToolChoiceMode,
        tools: Vec<AllowedTool>,
    },
}

#[derive(Deserialize, Serialize, ToSchema)]
pub struct ToolName {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    namespace: Option<String>,
}

#[derive(Deserialize, Serialize, ToSchema)]
#[schema(as = ResponsesAllowedTool)]
pub struct AllowedTool {
    r#type: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    namespace: Option<String>,
}

impl Default for ResponsesToolChoice {
    fn default() -> Self {
        Self::Mode(ToolChoiceMode::Auto)
    }
}

impl From<ResponsesToolChoice> for chat::ToolChoice {
    fn from(choice: ResponsesToolChoice) -> Self {
        use ResponsesToolChoice::{Mode, Tools};
        match choice {
            Mode(ToolChoiceMode::None) => Self::None,
            Mode(ToolChoiceMode::Auto) => Self::Auto,
            Mode(ToolChoiceMode::Required) => Self::Required,
            Tools(ChosenTools::Function(tool) | ChosenTools::Custom(tool)) => {
                Self::Named(flat_name(tool.namespace.as_deref(), &tool.name))
            }
            Tools(ChosenTools::AllowedTools { mode, tools }) => {
                // Hosted tools, which the model is not shown, have no name.
                let name =
                    |tool: AllowedTool| Some(flat_name(tool.namespace.as_deref(), &tool.name?));
                let names = Vec::from_iter(tools.into_iter().filter_map(name));
                match mode {
                    ToolChoiceMode::None => Self::None,
                    ToolChoiceMode::Auto if names.is_empty() => Self::None,
                    mode => Self::Allowed {
                        names,
                        is_required: mode == ToolChoiceMode::Required,
                    },
                }
            }
        }
    }
}
