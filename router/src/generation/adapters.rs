//! The LoRA adapters that the shards have loaded, by the names that requests use.

use crate::error::ValidationError;

/// TGI's clients send this name to mean whichever model is served.
pub const ANY_MODEL: &str = "tgi";

pub struct Adapters {
    pub base_model: String,
    pub names: Vec<String>,
}

impl Adapters {
    /// The shards' number for an adapter, from 1. The base model's is 0.
    pub(super) fn number(&self, name: Option<&str>) -> Result<u32, ValidationError> {
        let Some(name) = name.filter(|&name| name != ANY_MODEL && name != self.base_model) else {
            return Ok(0);
        };
        match self.names.iter().position(|loaded| loaded == name) {
            Some(index) => Ok(index as u32 + 1),
            None if self.names.is_empty() => Err(ValidationError::NoAdapters(name.to_owned())),
            None => Err(ValidationError::UnknownAdapter {
                name: name.to_owned(),
                loaded: self.names.join("`, `"),
                base_model: self.base_model.clone(),
            }),
        }
    }
}
