//! A JSON header and some byte strings in one checked safetensors file, for resuming work.

use std::collections::HashMap;
use std::path::Path;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::durable;
use crate::error::{At, Result};

pub struct Bundle<H> {
    pub header: H,
    pub parts: Vec<Vec<u8>>,
}

fn checksum(header: &str, parts: &[&[u8]]) -> String {
    parts.iter().fold(crc32c::crc32c(header.as_bytes()), |sum, part| crc32c::crc32c_append(sum, part)).to_string()
}

impl<H: Serialize> Bundle<H> {
    pub fn write(path: &Path, header: &H, parts: &[&[u8]]) -> Result<()> {
        let header = serde_json::to_string(header).at(path)?;
        let metadata = HashMap::from([("crc32c".into(), checksum(&header, parts)), ("header".into(), header)]);
        let views =
            parts.iter().map(|part| TensorView::new(Dtype::U8, vec![part.len()], part)).collect::<Result<Vec<_>, _>>();
        let named = views.at(path)?.into_iter().enumerate().map(|(index, view)| (index.to_string(), view));
        durable::write(path, &safetensors::serialize(named, Some(metadata)).at(path)?)
    }
}

impl<H: DeserializeOwned> Bundle<H> {
    /// `None` if there is no such file.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let Some(bytes) = durable::read(path)? else { return Ok(None) };
        let metadata = SafeTensors::read_metadata(&bytes).at(path)?.1.metadata().clone().unwrap_or_default();
        let tensors = SafeTensors::deserialize(&bytes).at(path)?;
        let parts: Vec<_> =
            (0..).map_while(|index: usize| tensors.tensor(&index.to_string()).ok()).map(|view| view.data()).collect();
        let header = metadata.get("header").filter(|header| metadata.get("crc32c") == Some(&checksum(header, &parts)));
        let header = serde_json::from_str(header.ok_or("it fails its checksum").at(path)?).at(path)?;
        Ok(Some(Self { header, parts: parts.into_iter().map(Vec::from).collect() }))
    }
}
