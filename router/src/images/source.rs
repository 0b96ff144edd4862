//! An image's URL, which holds the file or says where it is.

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use bytes::Bytes;
use percent_encoding::percent_decode_str;
use reqwest::Url;

use super::Vision;
use crate::scheduler::Digest;

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

pub enum Source {
    File(Digest, Bytes),
    Url(Url),
}

impl Source {
    /// An error is the cause and the remedy. Call this on a worker thread.
    pub fn parse(url: &str, vision: &Vision) -> Result<Self, String> {
        let Some(data) = url.trim_start().strip_prefix("data:") else {
            return vision.fetcher.check(url).map(Self::Url);
        };
        // The file's own header says what it is, so the media type is not read.
        let (_, encoded) = (data.split_once(";base64,"))
            .ok_or("its data: URL is not base64; write it as data:image/png;base64,…")?;
        // The `base64` command breaks its lines.
        let digits = percent_decode_str(encoded).filter(|byte| !byte.is_ascii_whitespace());
        let file = (BASE64.decode(Vec::from_iter(digits)))
            .map_err(|error| format!("its base64 is not valid ({error}); encode it again"))?;
        if file.len() > vision.max_bytes {
            return Err(too_large(vision.max_bytes));
        }
        Ok(Self::File(Digest::of(&file), file.into()))
    }
}

pub fn too_large(max_bytes: usize) -> String {
    format!("its file has more than {max_bytes} bytes; compress it, or raise --max-image-bytes")
}
