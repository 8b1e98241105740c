//! A saved session of the bundled file server.

use turnstile_fsd::testing::Direct;

use crate::Input;
use crate::fuse::{message, open_files, talk, with_server};

const UNLINK: u32 = 10;
const SETLK: u32 = 32;
const CREATE: u32 = 35;
const WRITE: u32 = 16;

/// The magic number and the version.
const HEADER_BYTES: usize = 12;

/// Edits a real session and makes its checksums right again, so that the parser behind them is
/// reached. A session that the server accepts is then used, and saved once more.
pub fn session(bytes: &[u8]) {
    with_server(bytes, |mut server, mut input| {
        open_files(&mut server);
        hold_more(&mut server);
        let saved = server.save().unwrap();
        server.restore(&saved).unwrap();

        let (header, mut records) = split(&saved);
        for _ in 0..=input.below(3) {
            edit(&mut records, &mut input);
        }
        if server.restore(&join(header, &records)).is_ok() {
            talk(&mut server, input);
            // The requests may have made a file too large to be read within the limits.
            let _ = server.save();
        }
    });
}

/// Adds a lock, and a deleted file with contents.
fn hold_more(server: &mut Direct) {
    let words =
        |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>();
    let requests = [
        // A write lock on bytes 0 to 9, through handle 1.
        message(SETLK, 2, &words(&[1, 7, 0, 9, 1, 0])),
        message(CREATE, 3, &[&words(&[2 | 0o100_644 << 32, 0])[..], b"new\0"].concat()),
        // Four bytes at offset 0 of handle 3.
        message(WRITE, 5, &[&words(&[3, 0, 4, 0, 0])[..], b"data"].concat()),
        message(UNLINK, 3, b"new\0"),
    ];
    for request in requests {
        let reply = server.ask(&request, u16::MAX).unwrap();
        // A read-only share refuses these.
        let error = i32::from_le_bytes(reply[4..8].try_into().unwrap());
        assert!([0, -libc::EROFS, -libc::EBADF].contains(&error), "{error}");
    }
}

fn edit(records: &mut Vec<Vec<u8>>, input: &mut Input<'_>) {
    let index = usize::from(input.any::<u8>()) % records.len();
    let record = &mut records[index];
    let at = usize::from(input.any::<u8>()) % (record.len() + 1);
    let end = record.len().min(at + 1);
    match input.below(8) {
        0 => {
            let copy = record.clone();
            records.insert(index, copy);
        }
        1 => record.truncate(at),
        2 => drop(record.splice(at..end, varint(input.number()))),
        3 => {
            // Names of the same length keep the rest of the record in its place.
            let (old, new) = input.one_of(&[("file", "../x"), ("dir", "up/"), ("up", "..")]);
            if let Some(at) = record.windows(old.len()).position(|it| it == old.as_bytes()) {
                record[at..][..new.len()].copy_from_slice(new.as_bytes());
            }
        }
        4 => drop(record.splice(at..end, [input.any()])),
        _ => drop(record.splice(at..end, [input.below(8)])),
    }
}

fn varint(mut number: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while number >= 0x80 {
        bytes.push(number.to_le_bytes()[0] | 0x80);
        number >>= 7;
    }
    bytes.push(number.to_le_bytes()[0]);
    bytes
}

fn split(state: &[u8]) -> (&[u8], Vec<Vec<u8>>) {
    let (header, mut rest) = state.split_at(HEADER_BYTES);
    let mut records = Vec::new();
    while let Some((len, after_len)) = rest.split_first_chunk() {
        let (record, after_record) = after_len.split_at(u32::from_le_bytes(*len) as usize);
        records.push(record.to_vec());
        rest = &after_record[size_of::<u32>()..];
    }
    (header, records)
}

fn join(header: &[u8], records: &[Vec<u8>]) -> Vec<u8> {
    let mut state = header.to_vec();
    let mut checksum = crc32fast::Hasher::new();
    for record in records {
        checksum.update(record);
        state.extend(u32::try_from(record.len()).unwrap().to_le_bytes());
        state.extend(record);
        state.extend(checksum.clone().finalize().to_le_bytes());
    }
    state
}
