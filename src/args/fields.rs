//! The syntax that device flags share: `FIRST,flag,key=value`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

const COMMAS: &str = "write a comma in a path twice";

/// Splits at single commas, into a path and its options. Two commas stand for one, so that any
/// path can be written.
pub fn split(text: &OsStr) -> Result<(OsString, Vec<String>), String> {
    let mut parts = Vec::new();
    let mut part = Vec::new();
    let mut bytes = text.as_bytes().iter().peekable();
    while let Some(&byte) = bytes.next() {
        if byte == b',' && bytes.next_if_eq(&&b',').is_none() {
            parts.push(std::mem::take(&mut part));
        } else {
            part.push(byte);
        }
    }
    parts.push(part);
    let first = OsString::from_vec(parts.remove(0));
    if first.is_empty() {
        return Err("it must start with a path".into());
    }
    let options: Result<_, _> = parts.into_iter().map(String::from_utf8).collect();
    Ok((first, options.map_err(|_| format!("an option is not UTF-8; {COMMAS}"))?))
}

/// Applies each option to `device`. `forms` are the options that it has, such as `ro` and
/// `queues=N`. `apply` gets a key and its value, and returns `None` for a wrong value.
pub fn apply_all<T>(
    mut device: T,
    options: impl IntoIterator<Item: AsRef<str>>,
    forms: &[&str],
    apply: fn(T, &str, Option<&str>) -> Option<T>,
) -> Result<T, String> {
    for option in options {
        let option = option.as_ref();
        let (key, value) = key_and_value(option);
        let Some(form) = forms.iter().find(|form| key_and_value(form).0 == key) else {
            let forms = forms.join(", ");
            return Err(format!("`{option}` is not one of the options {forms}; {COMMAS}"));
        };
        device = apply(device, key, value).ok_or_else(|| format!("`{option}` must be `{form}`"))?;
    }
    Ok(device)
}

pub fn key_and_value(option: &str) -> (&str, Option<&str>) {
    match option.split_once('=') {
        Some((key, value)) => (key, Some(value)),
        None => (option, None),
    }
}
