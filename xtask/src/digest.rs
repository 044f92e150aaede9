//! Digests, which name image blobs and cache directories.

use sha2::{Digest, Sha256};

/// A SHA-256 digest in hexadecimal.
pub fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect()
}
