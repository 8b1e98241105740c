//! Joins Turnstile's kernel parameters with the user's.

/// Makes a panic's reset differ from a reboot's, so that the two can be told apart without pvpanic.
/// Linux applies each `reboot=` in turn, so this stands beside the user's own.
pub(crate) const WARM_PANIC: &str = "reboot=panic_warm";

/// Whether the user's own `reboot=` leaves [`WARM_PANIC`] its meaning.
pub(crate) fn only_panics_are_warm(user: &str) -> bool {
    let settings = words(user).filter_map(|word| word.strip_prefix("reboot="));
    !settings
        .flat_map(|setting| setting.split(','))
        .any(|mode| mode.starts_with('w') || mode.starts_with("panic_"))
}

/// Whether `text` gives the kernel the parameter `name`, with or without a value.
pub(crate) fn sets(text: &str, name: &str) -> bool {
    words(text).any(|word| key(word) == name)
}

/// The defaults that `user` does not set, then `required`, then `user` as it stands. Whatever
/// follows a `--` in it therefore still goes to init.
pub(crate) fn compose(defaults: &[String], required: &[String], user: &str) -> String {
    let user_keys: Vec<_> = words(user).map(key).collect();
    let kept = defaults.iter().filter(|default| !user_keys.contains(&key(default)));
    let mut parts: Vec<_> = kept.chain(required).map(String::as_str).collect();
    if !user.is_empty() {
        parts.push(user);
    }
    parts.join(" ")
}

/// The kernel's own words, up to a `--`. Linux splits at white space outside double quotes.
fn words(text: &str) -> impl Iterator<Item = &str> {
    let mut quoted = false;
    text.split(move |character: char| {
        quoted ^= character == '"';
        character.is_ascii_whitespace() && !quoted
    })
    .take_while(|word| *word != "--")
}

/// What a word sets. Words that contradict each other have one key.
fn key(word: &str) -> String {
    match word.trim_matches('"').split('=').next().unwrap_or_default() {
        "ro" => "rw".into(),
        "debug" | "loglevel" | "ignore_loglevel" => "quiet".into(),
        name => name.replace('-', "_"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(user: &str) -> String {
        let defaults = ["console=ttyS0", "quiet", "rw"].map(String::from);
        compose(&defaults, &["dev=1".into()], user)
    }

    #[test]
    fn the_user_wins_where_both_set_a_key() {
        assert_eq!(with(""), "console=ttyS0 quiet rw dev=1");
        assert_eq!(with("console=hvc0"), "quiet rw dev=1 console=hvc0");
        assert_eq!(with("ro loglevel=7"), "console=ttyS0 dev=1 ro loglevel=7");
    }

    #[test]
    fn a_warm_reset_means_a_panic_unless_the_user_chooses_the_modes() {
        let users = ["reboot=k panic=1", "-- reboot=w", "reboot=k,warm", "reboot=panic_cold"];
        assert_eq!(users.map(only_panics_are_warm), [true, true, false, false]);
    }

    #[test]
    fn devices_are_never_replaced() {
        assert_eq!(with("dev=2"), "console=ttyS0 quiet rw dev=1 dev=2");
    }

    #[test]
    fn quoted_text_and_the_arguments_of_init_set_nothing() {
        for user in [r#"a="b  ro console=x""#, "a -- ro  console=x"] {
            assert_eq!(with(user), format!("console=ttyS0 quiet rw dev=1 {user}"));
        }
        assert_eq!(with(r#"a="b -- c" ro"#), r#"console=ttyS0 quiet dev=1 a="b -- c" ro"#);
    }
}
