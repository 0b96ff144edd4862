//! Fits tools' definitions to a template that fails on some, such as one without a description.

use serde_json::{Map, Value, json};

use super::Renderer;
use crate::chat::Message;
use crate::telemetry::warn_once;
use crate::text::RenderError;

impl Renderer<'_> {
    /// Leaves in `variables` the tools that the template can list, which may be none. Returns the
    /// tools as they were, and whether the template lists them.
    pub(super) fn fit_tools(
        &self,
        variables: &mut Map<String, Value>,
    ) -> Result<(Value, bool), RenderError> {
        let given = variables["tools"].clone();
        if !self.capabilities.lists_tools {
            return Ok((given, false));
        }
        let mut probe = Value::from(variables.clone());
        probe["messages"] = self
            .capabilities
            .input
            .messages(&[Message::new("user", "Hello.")]);
        let mut renders = |tools: &Value| {
            probe["tools"] = tools.clone();
            match self.template.render(&probe) {
                Err(error) if error.is_too_large => Err(error),
                outcome => Ok(outcome.is_ok()),
            }
        };
        if renders(&given)? {
            return Ok((given, true));
        }
        let mut completed = given.clone();
        for tool in completed.as_array_mut().into_iter().flatten() {
            complete(&mut tool["function"]);
        }
        let is_listed = renders(&completed)?;
        if is_listed {
            variables["tools"] = completed;
        } else if renders(&json!([]))? {
            variables["tools"] = json!([]);
            warn_once(
                "The chat template fails on a tool's schema, so the router lists the tools \
                 instead; simplify the schema to have the template's own list",
            );
        }
        Ok((given, is_listed))
    }
}

/// Adds the optional fields that templates take for granted.
fn complete(function: &mut Value) {
    add_missing(function, json!({"description": "", "parameters": {}}));
    let parameters = &mut function["parameters"];
    add_missing(
        parameters,
        json!({"type": "object", "properties": {}, "required": []}),
    );
    let properties = parameters
        .get_mut("properties")
        .and_then(Value::as_object_mut);
    for property in properties.into_iter().flat_map(Map::values_mut) {
        add_missing(property, json!({"description": ""}));
        // Some templates append a default to a string.
        if let Some(default) = property.get_mut("default").filter(|of| !of.is_string()) {
            *default = default.to_string().into();
        }
    }
}

fn add_missing(object: &mut Value, defaults: Value) {
    if let (Value::Object(fields), Value::Object(defaults)) = (object, defaults) {
        for (key, value) in defaults {
            fields.entry(key).or_insert(value);
        }
    }
}
