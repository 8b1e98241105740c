//! Recognises and undoes the compression of a layer or an archive.

use std::io::{self, BufRead, Read};

use flate2::bufread::MultiGzDecoder;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

use crate::blob::Blob;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    /// Goes by the first bytes, as Docker does, since media types are often wrong.
    pub(crate) fn detect(blob: &Blob) -> io::Result<Self> {
        let mut magic = Vec::new();
        blob.slice(0, 10).read_to_end(&mut magic)?;
        let unsupported = |format| {
            io::Error::other(format!("it is compressed with {format}; only gzip and zstd are read"))
        };
        match magic[..] {
            [0x1f, 0x8b, 8, ..] => Ok(Self::Gzip),
            // A frame of data, or a skippable frame (RFC 8878, 3.1).
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Ok(Self::Zstd),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Err(unsupported("xz")),
            [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y'] => Err(unsupported("bzip2")),
            _ => Ok(Self::None),
        }
    }

    /// The decoder ends only when `input` does, so that a check at the input's end always runs.
    pub(crate) fn decoder<'a>(self, input: impl BufRead + Send + 'a) -> Box<dyn Read + Send + 'a> {
        match self {
            Self::None => Box::new(input),
            Self::Gzip => Box::new(MultiGzDecoder::new(input)),
            Self::Zstd => Box::new(ZstdFrames { input, frame: FrameDecoder::new() }),
        }
    }
}

/// Decodes any number of zstd frames. A `zstd:chunked` layer has many, and skippable ones.
struct ZstdFrames<R> {
    input: R,
    frame: FrameDecoder,
}

impl<R: BufRead> ZstdFrames<R> {
    fn start_frame(&mut self) -> io::Result<()> {
        match self.frame.reset(&mut self.input) {
            Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame {
                length,
                ..
            })) => io::copy(&mut (&mut self.input).take(length.into()), &mut io::sink()).map(drop),
            result => result.map_err(io::Error::other),
        }
    }
}

impl<R: BufRead> Read for ZstdFrames<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.frame.can_collect() == 0 {
            if !self.frame.is_finished() {
                let amount = BlockDecodingStrategy::UptoBlocks(1);
                self.frame.decode_blocks(&mut self.input, amount).map_err(io::Error::other)?;
            } else if self.input.fill_buf()?.is_empty() {
                return Ok(0);
            } else {
                self.start_frame()?;
            }
        }
        self.frame.read(buffer)
    }
}
