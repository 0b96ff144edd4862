//! What happens to the parts of a schema that cannot be enforced.

use crate::telemetry::warn_once;

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// They are refused.
    Strict,
    /// They are dropped, and the rest is enforced.
    Lenient,
}

impl Mode {
    /// Passes an error on in strict mode, and otherwise logs that `what` is dropped and returns
    /// `None`. The error may quote the schema, so it is not logged.
    pub fn tolerate<T>(self, result: Result<T, String>, what: &str) -> Result<Option<T>, String> {
        if result.is_err() && self == Self::Lenient {
            warn_once(format!(
                "A tool that is not strict has {what}, which is not enforced; \
                 set `strict` to get an error with the details"
            ));
            return Ok(None);
        }
        result.map(Some)
    }
}
