//! Large values that many runs have in common, each kept once.

use std::collections::HashMap;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::protocol::{Code, Failure};

/// Some bytes and their digest. It is stored as the digest alone, and comes back without its
/// bytes until [`Blobs::share`] has been called on it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Blob {
    digest: Key,
    #[serde(skip)]
    bytes: Arc<[u8]>,
}

/// A SHA-256 digest.
pub type Key = [u64; 4];

impl Blob {
    pub fn new(bytes: &[u8]) -> Self {
        Self { digest: bytemuck::pod_read_unaligned(&Sha256::digest(bytes)), bytes: bytes.into() }
    }

    pub fn json(value: &impl Serialize) -> Result<Self, Failure> {
        Ok(Self::new(&serde_json::to_vec(value).map_err(|error| Code::Internal.because(error))?))
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Failure> {
        serde_json::from_slice(&self.bytes).map_err(|error| Code::Internal.because(error))
    }

    pub fn key(&self) -> Key {
        self.digest
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}

#[derive(Default)]
pub struct Blobs(HashMap<Key, Arc<[u8]>>);

impl Blobs {
    /// Makes `blob` use the one copy of its bytes. Says whether it brought that copy.
    pub fn share(&mut self, blob: &mut Blob) -> bool {
        let known = self.0.len();
        blob.bytes =
            Arc::clone(self.0.entry(blob.digest).or_insert_with(|| Arc::clone(&blob.bytes)));
        self.0.len() > known
    }

    pub fn get(&self, key: Key) -> Option<&[u8]> {
        self.0.get(&key).map(|bytes| &**bytes)
    }

    pub fn keys(&self) -> impl Iterator<Item = Key> {
        self.0.keys().copied()
    }

    /// Forgets the bytes that nothing uses, and returns their keys.
    pub fn collect(&mut self) -> Vec<Key> {
        self.0.extract_if(|_, bytes| Arc::strong_count(bytes) == 1).map(|(key, _)| key).collect()
    }
}
