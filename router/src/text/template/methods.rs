//! The methods of Python's `str`, `list` and `dict` that minijinja lacks or implements differently.

use minijinja::value::{Kwargs, Tuple, ValueKind, from_args};
use minijinja::{Error, State, Value};

use super::error::invalid;

pub fn call(state: &mut State, of: &Value, method: &str, args: &[Value]) -> Result<Value, Error> {
    let result = match (of.as_str(), of.kind(), method) {
        (Some(text), ..) => string_method(text, method, args)?,
        (_, ValueKind::Seq | ValueKind::Map, "copy") => Some(of.clone()),
        (_, ValueKind::Seq, "index") => {
            let (wanted,): (&Value,) = from_args(args)?;
            let index = of.try_iter()?.position(|item| item == *wanted);
            Some(
                index
                    .ok_or_else(|| invalid("it is not in the list"))?
                    .into(),
            )
        }
        _ => None,
    };
    match result {
        Some(result) => Ok(result),
        None => minijinja_contrib::pycompat::unknown_method_callback(state, of, method, args),
    }
}

/// Matches the given characters, or by default what Python takes for whitespace.
pub fn among(characters: Option<&str>) -> impl Fn(char) -> bool + Copy {
    move |character| match characters {
        Some(characters) => characters.contains(character),
        None => character.is_whitespace() || ('\x1c'..='\x1f').contains(&character),
    }
}

fn string_method(text: &str, method: &str, args: &[Value]) -> Result<Option<Value>, Error> {
    let optional = || from_args::<(Option<&str>,)>(args).map(|(argument,)| argument);
    let required = || from_args::<(&str,)>(args).map(|(argument,)| argument);
    Ok(Some(match method {
        "strip" => text.trim_matches(among(optional()?)).into(),
        "lstrip" => text.trim_start_matches(among(optional()?)).into(),
        "rstrip" => text.trim_end_matches(among(optional()?)).into(),
        "removeprefix" => text.strip_prefix(required()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(required()?).unwrap_or(text).into(),
        "title" => title(text).into(),
        "split" => split(text, args, false)?,
        "rsplit" => split(text, args, true)?,
        "splitlines" => {
            let (keep_ends,): (Option<bool>,) = from_args(args)?;
            lines(text, keep_ends == Some(true))
        }
        "partition" | "rpartition" => {
            let separator = required()?;
            let around = |(before, after)| [before, separator, after];
            let parts = match method {
                "partition" => text.split_once(separator).map_or([text, "", ""], around),
                _ => text.rsplit_once(separator).map_or(["", "", text], around),
            };
            Tuple::from(parts.map(Value::from)).into()
        }
        "find" | "rfind" | "index" | "rindex" => match find(text, args, method.starts_with('r'))? {
            Some(index) => index.into(),
            None if method.ends_with("find") => (-1).into(),
            None => return Err(invalid("substring not found")),
        },
        _ => return Ok(None),
    }))
}

/// Indices count characters, and negative ones count from the end.
fn find(text: &str, args: &[Value], from_end: bool) -> Result<Option<usize>, Error> {
    let (wanted, start, end): (&str, Option<isize>, Option<isize>) = from_args(args)?;
    let offset = |index: isize| match usize::try_from(index) {
        Ok(index) => (text.char_indices().nth(index)).map_or(text.len(), |(offset, _)| offset),
        Err(_) => (text.char_indices().nth_back(index.unsigned_abs() - 1)).map_or(0, |(at, _)| at),
    };
    let start = start.map_or(0, offset);
    let found = (text.get(start..end.map_or(text.len(), offset))).and_then(|part| match from_end {
        true => part.rfind(wanted),
        false => part.find(wanted),
    });
    Ok(found.map(|offset| text[..start + offset].chars().count()))
}

fn split(text: &str, args: &[Value], from_end: bool) -> Result<Value, Error> {
    let (separator, limit, named): (Option<&str>, Option<i64>, Kwargs) = from_args(args)?;
    let separator = separator.or(named.get("sep")?);
    let limit = limit.or(named.get("maxsplit")?);
    named.assert_all_used()?;
    let max_parts = limit.and_then(|limit| usize::try_from(limit).ok());
    let max_parts = max_parts.map_or(usize::MAX, |splits| splits + 1);
    let mut parts: Vec<_> = match separator {
        Some("") => return Err(invalid("empty separator")),
        Some(separator) if from_end => text.rsplitn(max_parts, separator).collect(),
        Some(separator) => text.splitn(max_parts, separator).collect(),
        None => words(text, max_parts, from_end),
    };
    if from_end {
        parts.reverse();
    }
    Ok(parts.into_iter().collect())
}

/// Splits at whitespace, and lists the words as found. The last of `max_parts` holds all the rest.
fn words(mut rest: &str, max_parts: usize, from_end: bool) -> Vec<&str> {
    let space = among(None);
    let mut words = Vec::new();
    loop {
        let word_and_rest = if from_end {
            rest = rest.trim_end_matches(space);
            rest.rsplit_once(space).map(|(rest, word)| (word, rest))
        } else {
            rest = rest.trim_start_matches(space);
            rest.split_once(space)
        };
        let Some((word, others)) = word_and_rest.filter(|_| words.len() + 1 < max_parts) else {
            words.extend(Some(rest).filter(|rest| !rest.is_empty()));
            return words;
        };
        words.push(word);
        rest = others;
    }
}

fn lines(mut rest: &str, keep_ends: bool) -> Value {
    let is_break = among(Some("\n\r\x0b\x0c\x1c\x1d\x1e\u{85}\u{2028}\u{2029}"));
    let mut lines = Vec::new();
    while let Some((at, found)) = rest.match_indices(is_break).next() {
        let end = at + found.len() + usize::from(rest[at..].starts_with("\r\n"));
        lines.push(&rest[..if keep_ends { end } else { at }]);
        rest = &rest[end..];
    }
    lines.extend(Some(rest).filter(|rest| !rest.is_empty()));
    lines.into_iter().collect()
}

/// A word is a run of cased letters, unlike in the filter of the same name.
fn title(text: &str) -> String {
    let mut titled = String::new();
    let mut in_word = false;
    for character in text.chars() {
        if in_word {
            titled.extend(character.to_lowercase());
        } else {
            titled.extend(character.to_uppercase());
        }
        in_word = character.is_lowercase() || character.is_uppercase();
    }
    titled
}
