//! A prompt that a client sends as embeddings, in the safetensors format.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use half::{bf16, f16};
use safetensors::{Dtype, SafeTensors};

use crate::error::ValidationError;
use crate::scheduler::{Digest, EmbeddedRun};

/// `torch.save` writes a zip file, or a bare pickle in its older form.
const PICKLE_MAGICS: [&[u8]; 2] = [b"PK\x03\x04", b"\x80\x02\x8a"];

/// `width` is the model's hidden size. Call this on a worker thread.
pub fn parse_embeddings(base64: &str, width: usize) -> Result<EmbeddedRun, ValidationError> {
    let invalid = |cause: String| ValidationError::PromptEmbeddings { cause, width };
    let file = (BASE64_STANDARD.decode(base64)).map_err(|_| invalid("is not base64".into()))?;
    let tensors = SafeTensors::deserialize(&file).map_err(|error| {
        match PICKLE_MAGICS.iter().any(|magic| file.starts_with(magic)) {
            true => invalid("is a pickle from torch.save, which is never loaded".into()),
            false => invalid(format!("is not a safetensors file ({error})")),
        }
    })?;
    let [(_, tensor)] = &tensors.tensors()[..] else {
        return Err(invalid(format!("has {} tensors", tensors.len())));
    };
    let length = match *tensor.shape() {
        [length, found] | [1, length, found] if length > 0 && found == width => length,
        ref shape => return Err(invalid(format!("has the shape {shape:?}"))),
    };
    let halves = || tensor.data().as_chunks().0.iter().copied();
    let words = || tensor.data().as_chunks().0.iter().copied();
    let values: Vec<f32> = match tensor.dtype() {
        Dtype::F32 => words().map(f32::from_le_bytes).collect(),
        Dtype::F16 => halves().map(|of| f16::from_le_bytes(of).into()).collect(),
        Dtype::BF16 => halves().map(|of| bf16::from_le_bytes(of).into()).collect(),
        other => return Err(invalid(format!("has the type {other}"))),
    };
    if !values.iter().all(|value| value.is_finite()) {
        return Err(invalid("has NaN or infinite values".into()));
    }
    let values = Vec::from_iter(values.into_iter().flat_map(f32::to_le_bytes));
    Ok(EmbeddedRun {
        positions: 0..length,
        digest: Digest::of(&values),
        values: values.into(),
        grid_width: 0,
        is_image: false,
        is_indivisible: false,
    })
}
