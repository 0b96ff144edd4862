//! Where a checkpoint keeps its chat templates.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use crate::text::files::{self, LoadError};

pub const DEFAULT: &str = "default";

/// The texts of templates, by name.
pub type Sources = BTreeMap<String, String>;

/// The `chat_template` of a JSON file.
#[derive(Clone, Deserialize)]
#[serde(untagged)]
pub enum Embedded {
    One(String),
    List(Vec<Named>),
    Map(Sources),
}

#[derive(Clone, Deserialize)]
pub struct Named {
    name: String,
    template: String,
}

#[derive(Default, Deserialize)]
struct File {
    chat_template: Option<Embedded>,
}

impl From<Embedded> for Sources {
    fn from(embedded: Embedded) -> Self {
        match embedded {
            Embedded::One(source) => [(DEFAULT.to_owned(), source)].into(),
            Embedded::List(list) => (list.into_iter())
                .map(|entry| (entry.name, entry.template))
                .collect(),
            Embedded::Map(sources) => sources,
        }
    }
}

/// The templates of the first place that has any. `configured` is from `tokenizer_config.json`.
pub fn find(model_dir: &Path, configured: Option<Embedded>) -> Result<Sources, LoadError> {
    let sources = jinja_files(model_dir)?;
    if !sources.is_empty() {
        return Ok(sources);
    }
    let embedded_in =
        |name| files::read_if_present::<File>(&model_dir.join(name)).map(|file| file.chat_template);
    let embedded = match embedded_in("chat_template.json")?.or(configured) {
        None => embedded_in("processor_config.json")?,
        found => found,
    };
    Ok(embedded.map(Sources::from).unwrap_or_default())
}

fn jinja_files(model_dir: &Path) -> Result<Sources, LoadError> {
    let mut paths = vec![(DEFAULT.to_owned(), model_dir.join("chat_template.jinja"))];
    let directory = model_dir.join("additional_chat_templates");
    if directory.is_dir() {
        let unreadable = |error| LoadError::new(&directory, error);
        for entry in directory.read_dir().map_err(unreadable)? {
            let entry = entry.map_err(unreadable)?;
            if let Some(name) = entry.file_name().to_string_lossy().strip_suffix(".jinja") {
                paths.push((name.to_owned(), entry.path()));
            }
        }
    }
    (paths.into_iter().filter(|(_, path)| path.exists()))
        .map(|(name, path)| Ok((name, files::read_text(&path)?)))
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_place_overrides_the_later_ones() {
        let dir = tempfile::tempdir().unwrap();
        let write = |name, text: &str| std::fs::write(dir.path().join(name), text).unwrap();
        let list = json!([{"name": "rag", "template": "r"}, {"name": "default", "template": "b"}]);
        let configured = || serde_json::from_value(list.clone()).unwrap();
        let found = |configured| json!(find(dir.path(), configured).unwrap());

        assert_eq!(found(None), json!({}));
        write("processor_config.json", r#"{"chat_template": "a"}"#);
        assert_eq!(found(None), json!({"default": "a"}));
        assert_eq!(found(configured()), json!({"default": "b", "rag": "r"}));
        write("chat_template.json", r#"{"chat_template": "c"}"#);
        assert_eq!(found(configured()), json!({"default": "c"}));
        write("chat_template.jinja", "\u{FEFF}d");
        assert_eq!(found(configured()), json!({"default": "d"}));
    }
}
