//! Errors that containerd tells apart by their codes.

use containerd_shim::protos::ttrpc::{self, Code};

/// An error with a code other than `UNKNOWN`.
#[derive(Debug, thiserror::Error)]
#[error("{1}")]
pub struct StatusError(pub Code, pub String);

pub fn to_ttrpc(error: &anyhow::Error) -> ttrpc::Error {
    let code = error.downcast_ref().map_or(Code::UNKNOWN, |StatusError(code, _)| *code);
    ttrpc::Error::RpcStatus(ttrpc::get_status(code, format!("{error:#}")))
}

pub fn not_implemented() -> StatusError {
    StatusError(Code::UNIMPLEMENTED, "checkpoints are not implemented".into())
}
