//! The value of `--disk` and `--rootfs`.

use std::ffi::OsString;

use turnstile::{Disk, DiskCache, DiskEngine, DiskFormat};

use super::fields;
use super::size::{parse_bandwidth, parse_frequency};

const FORMS: &[&str] = &[
    "ro",
    "at=PATH",
    "direct",
    "queues=N",
    "cache=writeback|unsafe",
    "serial=TEXT",
    "format=raw|qcow2",
    "overlay=FILE",
    "ephemeral",
    "engine=auto|threads|mmap",
    "poll=on|off",
    "bandwidth=N(B|K|M|G)",
    "iops=N",
    "write-bandwidth=N(B|K|M|G)",
    "write-iops=N",
];

pub fn parse(text: OsString) -> Result<Disk, String> {
    let (path, options) = fields::split(&text)?;
    fields::apply_all(Disk::new(path), options, FORMS, apply)
}

fn apply(disk: Disk, key: &str, value: Option<&str>) -> Option<Disk> {
    Some(match (key, value) {
        ("ro", None) => disk.read_only(true),
        ("at", Some(path)) => disk.at(path),
        ("direct", None) => disk.direct(true),
        ("queues", Some(count)) => disk.queues(count.parse().ok()?),
        ("cache", Some("writeback")) => disk.cache(DiskCache::Writeback),
        ("cache", Some("unsafe")) => disk.cache(DiskCache::Unsafe),
        ("serial", Some(text)) => disk.serial(text),
        ("format", Some("raw")) => disk.format(DiskFormat::Raw),
        ("format", Some("qcow2")) => disk.format(DiskFormat::Qcow2),
        ("overlay", Some(path)) if !path.is_empty() => disk.overlay(path),
        ("ephemeral", None) => disk.ephemeral(true),
        ("engine", Some("auto")) => disk.engine(DiskEngine::Auto),
        ("engine", Some("threads")) => disk.engine(DiskEngine::Threads),
        ("engine", Some("mmap")) => disk.engine(DiskEngine::Mmap),
        ("poll", Some(state @ ("on" | "off"))) => disk.poll(state == "on"),
        ("bandwidth", Some(limit)) => disk.bandwidth_limit(parse_bandwidth(limit)?),
        ("iops", Some(limit)) => disk.request_limit(parse_frequency(limit)?),
        ("write-bandwidth", Some(limit)) => disk.write_bandwidth_limit(parse_bandwidth(limit)?),
        ("write-iops", Some(limit)) => disk.write_request_limit(parse_frequency(limit)?),
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStringExt;

    use super::*;

    #[test]
    fn any_path_can_be_written() {
        assert_eq!(parse("a b=c,,d,ro".into()), Ok(Disk::new("a b=c,d").read_only(true)));
        assert_eq!(parse("a,,,serial=x,,y".into()), Ok(Disk::new("a,").serial("x,y")));
        let latin1 = OsString::from_vec(b"caf\xe9".to_vec());
        assert_eq!(parse(latin1.clone()), Ok(Disk::new(latin1)));
    }

    #[test]
    fn a_wrong_option_is_shown_beside_the_right_form() {
        let error = |text: &str| parse(text.into()).unwrap_err();
        assert_eq!(error("a,cache=none"), "`cache=none` must be `cache=writeback|unsafe`");
        assert_eq!(error("a,ro=no"), "`ro=no` must be `ro`");
        assert_eq!(error("a,iops=0"), "`iops=0` must be `iops=N`");
        assert_eq!(error("a,bandwidth=1000"), "`bandwidth=1000` must be `bandwidth=N(B|K|M|G)`");
        assert!(error("a,b.img").ends_with("write a comma in a path twice"));
    }
}
