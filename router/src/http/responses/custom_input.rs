//! Reads a custom tool's input out of the call's JSON, `{"input": "…"}`, while it is being written.

/// The only argument of the function that stands for a custom tool.
pub const ARGUMENT: &str = "input";

#[derive(Default)]
pub struct InputDecoder {
    place: Place,
    /// The escape that is being read, from its backslash on.
    escape: String,
    /// UTF-16 that has not been returned. Between fragments it is at most half a surrogate pair.
    units: Vec<u16>,
}

#[derive(Clone, Copy, Default)]
enum Place {
    #[default]
    BeforeColon,
    BeforeString,
    InString,
    AfterString,
}

impl InputDecoder {
    /// Returns the text that this fragment of JSON adds to the input.
    pub fn push(&mut self, json: &str) -> String {
        for character in json.chars() {
            match (self.place, character) {
                (Place::BeforeColon, ':') => self.place = Place::BeforeString,
                (Place::BeforeString, '"') => self.place = Place::InString,
                (Place::InString, _) if character == '\\' || !self.escape.is_empty() => {
                    self.escape.push(character);
                    if let Some(unit) = unescape(&self.escape) {
                        self.units.push(unit);
                        self.escape.clear();
                    }
                }
                (Place::InString, '"') => self.place = Place::AfterString,
                (Place::InString, _) => self.units.extend(&*character.encode_utf16(&mut [0; 2])),
                _ => {}
            }
        }
        let awaits_pair = matches!(
            (self.place, self.units.last()),
            (Place::InString, Some(0xD800..=0xDBFF))
        );
        let num_ready = self.units.len() - usize::from(awaits_pair);
        String::from_utf16_lossy(self.units.drain(..num_ready).as_slice())
    }
}

/// Returns `None` until the escape is complete.
fn unescape(escape: &str) -> Option<u16> {
    const REPLACEMENT: u16 = 0xFFFD;
    match escape.strip_prefix("\\u") {
        Some(digits) if digits.len() < 4 => None,
        Some(digits) => Some(u16::from_str_radix(digits, 16).unwrap_or(REPLACEMENT)),
        None if escape == "\\" => None,
        None => {
            let character = serde_json::from_str::<char>(&format!("\"{escape}\""));
            Some(character.map_or(REPLACEMENT, |character| character as u16))
        }
    }
}
