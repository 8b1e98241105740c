//! Sizes and times as people write them.

use std::num::NonZeroU64;
use std::time::Duration;

use turnstile::Rate;

const MIB: u64 = 1 << 20;

/// Every unit is a power of 1024, and a bare number is MiB.
pub fn parse_bytes(text: &str) -> Result<u64, String> {
    let number = text.trim().trim_end_matches(char::is_alphabetic);
    let shift = match text.trim()[number.len()..].to_lowercase().as_str() {
        "b" => Some(0),
        "k" | "kb" | "ki" | "kib" => Some(10),
        "" | "m" | "mb" | "mi" | "mib" => Some(20),
        "g" | "gb" | "gi" | "gib" => Some(30),
        "t" | "tb" | "ti" | "tib" => Some(40),
        _ => None,
    };
    let bytes = shift.and_then(|shift| scale(number.trim_end(), 1 << shift));
    bytes.ok_or_else(|| "expected a size such as 512M or 1.5G".into())
}

/// Rounds up to whole MiB.
pub fn parse_mib(text: &str) -> Result<u64, String> {
    parse_bytes(text).map(|bytes| bytes.div_ceil(MIB))
}

/// Bytes a second. It needs a unit: a bare number would be MiB here, and is bytes to other VMMs.
pub fn parse_bandwidth(text: &str) -> Option<Rate> {
    if !text.ends_with(char::is_alphabetic) {
        return None;
    }
    NonZeroU64::new(parse_bytes(text).ok()?).map(Rate::per_second)
}

/// Requests or packets a second.
pub fn parse_frequency(text: &str) -> Option<Rate> {
    text.parse().ok().map(Rate::per_second)
}

/// A bare number is seconds.
pub fn parse_interval(text: &str) -> Result<Duration, String> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit_millis = match &text[number.len()..] {
        "ms" => Some(1),
        "" | "s" => Some(1000),
        "m" | "min" => Some(60_000),
        "h" => Some(3_600_000),
        _ => None,
    };
    let millis =
        unit_millis.and_then(|unit| scale(number.trim(), unit)).filter(|millis| *millis > 0);
    millis.map(Duration::from_millis).ok_or_else(|| "expected a time such as 250ms or 1.5s".into())
}

/// A decimal number times `unit`, without a float's rounding.
fn scale(number: &str, unit: u128) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let divisor = 10_u128.checked_pow(fraction.len().try_into().ok()?)?;
    (digits.checked_mul(unit)? / divisor).try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_spellings_are_understood() {
        for text in ["512", "512M", "512m", "512MiB", "512 MB", "512Mi", "524288k", ".5G"] {
            assert_eq!(parse_mib(text), Ok(512), "{text}");
        }
        assert_eq!(
            ["1G", "1.5G", "1.1g", "1T"].map(parse_mib),
            [1024, 1536, 1127, 1 << 20].map(Ok)
        );
    }

    #[test]
    fn an_interval_has_a_unit_or_is_seconds_and_is_never_zero() {
        let millis = |text| parse_interval(text).ok().map(|interval| interval.as_millis());
        assert_eq!(
            ["250ms", "0.25", "1.5s", "2m"].map(millis),
            [250, 250, 1500, 120_000].map(Some)
        );
        assert_eq!(["0", "0.1ms", "-1", "1d", ""].map(millis), [None; 5]);
    }

    #[test]
    fn what_is_no_size_is_refused() {
        for text in ["", "G", "-1", "1X", "1.2.3", "1e3", "1,5G", "99999999999T", "1é"] {
            assert!(parse_bytes(text).is_err(), "{text}");
        }
    }
}
