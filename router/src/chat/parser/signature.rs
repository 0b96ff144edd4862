//! What the parser needs to know of a tool. It is small, since a waiting request holds it.

use crate::grammar::{Schema, Types};

pub struct Signature {
    pub name: String,
    properties: Vec<(String, Types)>,
    other_properties: Types,
}

impl Signature {
    pub fn new(name: &str, schema: &Schema) -> Self {
        let properties = schema.properties().into_iter();
        Self {
            name: name.to_owned(),
            properties: properties.map(|(key, of, _)| (key, of.types())).collect(),
            other_properties: (schema.other_properties())
                .map_or_else(Types::default, |of| of.types()),
        }
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.properties.iter().map(|(key, _)| key.as_str())
    }

    pub fn types(&self, key: &str) -> Types {
        let listed = self.properties.iter().find(|(name, _)| name == key);
        listed.map_or(self.other_properties, |&(_, types)| types)
    }
}
