//! The LoRA adapters that the shards have loaded, by the names that requests use.

use crate::error::ValidationError;

/// TGI's clients send this name to mean whichever model is served.
pub const ANY_MODEL: &str = "tgi";

pub struct Adapters {
    /// The base model's name in responses. Requests may also use `model_id`.
    pub base_model: String,
    pub model_id: String,
    pub names: Vec<String>,
}

impl Adapters {
    /// The adapter that `model` asks for on a route under `/v1`, or `None` for the base model. A
    /// server without adapters ignores the name, because clients send arbitrary ones.
    pub fn answering<'a>(&self, model: Option<&'a str>) -> Option<&'a str> {
        model.filter(|name| !self.names.is_empty() && !self.is_base(name))
    }

    fn is_base(&self, name: &str) -> bool {
        name == ANY_MODEL || name == self.base_model || name == self.model_id
    }

    /// The shards' number for an adapter, from 1. The base model's is 0.
    pub fn number(&self, name: Option<&str>) -> Result<u32, ValidationError> {
        let Some(name) = name.filter(|name| !self.is_base(name)) else {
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
