//! Numbers as people read them.

/// `41,000`
pub fn grouped(count: u64) -> String {
    match count {
        ..1000 => count.to_string(),
        _ => format!("{},{:03}", grouped(count / 1000), count % 1000),
    }
}

/// `1 request`, `41,000 requests`
pub fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(count), if count == 1 { "" } else { "s" })
}

/// `512 B`, `1.50 MiB`
pub fn bytes(count: u64) -> String {
    scaled(count, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB", "PiB"])
}

/// `12.3 µs`, `450 s`
pub fn time(nanos: u64) -> String {
    scaled(nanos, 1000.0, &["ns", "µs", "ms", "s"])
}

/// Three significant digits, or as many as the whole part has.
fn scaled(count: u64, step: f64, units: &[&str]) -> String {
    let mut value = count as f64;
    let mut unit = 0;
    while value >= step && unit + 1 < units.len() {
        value /= step;
        unit += 1;
    }
    let decimals =
        if unit == 0 { 0 } else { usize::from(value < 100.0) + usize::from(value < 10.0) };
    format!("{value:.decimals$} {}", units[unit])
}

/// The entries of a map of counts that are not zero, the largest first.
pub fn largest_first(counts: &turnstile::stats::Counts) -> Vec<(&str, u64)> {
    let mut entries: Vec<_> = counts.iter().map(|(name, count)| (name.as_str(), *count)).collect();
    entries.retain(|(_, count)| *count > 0);
    entries.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
    entries
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_short_and_keep_their_size() {
        assert_eq!([0, 999, 1_002_003].map(grouped), ["0", "999", "1,002,003"]);
        assert_eq!([1023, 1536, 200 << 20].map(bytes), ["1023 B", "1.50 KiB", "200 MiB"]);
        assert_eq!([999, 12_340, 7_200_000_000_000].map(time), ["999 ns", "12.3 µs", "7200 s"]);
    }
}
