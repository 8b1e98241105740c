//! The challenges in a `WWW-Authenticate` header (RFC 9110, 11.6.1).

use std::collections::HashMap;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Challenge {
    /// In lower case, as the parameters' names are.
    pub scheme: String,
    pub parameters: HashMap<String, String>,
}

pub(super) fn parse(header: &str) -> Vec<Challenge> {
    let mut challenges: Vec<Challenge> = Vec::new();
    let mut rest = header;
    loop {
        rest = rest.trim_start_matches([' ', '\t', ',']);
        if rest.is_empty() {
            return challenges;
        }
        let word;
        (word, rest) = rest.split_at(rest.find([' ', '\t', ',', '=']).unwrap_or(rest.len()));
        let word = word.to_ascii_lowercase();
        let Some(after_sign) = rest.trim_start().strip_prefix('=') else {
            challenges.push(Challenge { scheme: word, parameters: HashMap::new() });
            continue;
        };
        let value;
        (value, rest) = split_value(after_sign.trim_start());
        if let Some(challenge) = challenges.last_mut() {
            challenge.parameters.insert(word, value);
        }
    }
}

/// Splits a token or a quoted string from the start of `text`.
fn split_value(text: &str) -> (String, &str) {
    let Some(quoted) = text.strip_prefix('"') else {
        let (value, rest) = text.split_once(',').unwrap_or((text, ""));
        return (value.trim_end().into(), rest);
    };
    let mut value = String::new();
    let mut characters = quoted.chars();
    while let Some(character) = characters.next() {
        match character {
            '"' => break,
            '\\' => value.extend(characters.next()),
            _ => value.push(character),
        }
    }
    (value, characters.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_header_may_hold_several_challenges() {
        let header = r#"Basic realm="a \"b\"", BEARER Realm=https://x/t ,scope = "r:a:pull,push""#;
        let [basic, bearer] = &parse(header)[..] else { panic!() };
        assert_eq!((&*basic.scheme, &*basic.parameters["realm"]), ("basic", "a \"b\""));
        assert_eq!((&*bearer.scheme, &*bearer.parameters["realm"]), ("bearer", "https://x/t"));
        assert_eq!(bearer.parameters["scope"], "r:a:pull,push");
    }

    #[test]
    fn nonsense_ends() {
        for header in ["", "=", "= =\"", "a=\"\\", ",,"] {
            assert_eq!(parse(header), []);
        }
    }
}
