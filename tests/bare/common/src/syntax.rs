//! One syntax for both directions: a name, then `key=value` fields.
//!
//! The macros derive the writer and the parser from one definition, so the two cannot drift apart.

use core::fmt;

/// Text that is not a step, or not a line of the guest's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SyntaxError;

impl fmt::Display for SyntaxError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("unknown name, unknown field or malformed value")
    }
}

impl core::error::Error for SyntaxError {}

pub(crate) struct Style {
    pub separator: char,
    pub writes_defaults: bool,
}

/// What follows the name.
pub(crate) trait Payload<'a>: Sized {
    fn parse(text: &'a str, style: &Style) -> Result<Self, SyntaxError>;
    fn write(&self, f: &mut fmt::Formatter<'_>, style: &Style) -> fmt::Result;
}

impl<'a> Payload<'a> for &'a str {
    fn parse(text: &'a str, _: &Style) -> Result<Self, SyntaxError> {
        Ok(text)
    }

    fn write(&self, f: &mut fmt::Formatter<'_>, style: &Style) -> fmt::Result {
        write!(f, "{}{self}", style.separator)
    }
}

pub(crate) fn write_message<'a>(
    f: &mut fmt::Formatter<'_>,
    word: &str,
    payload: &impl Payload<'a>,
    style: &Style,
) -> fmt::Result {
    f.write_str(word)?;
    payload.write(f, style)
}

/// Defines an enum whose variants are single words.
macro_rules! keywords {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $word:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $($(#[$variant_doc])* $variant,)* }

        impl core::fmt::Display for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                f.write_str(match self { $(Self::$variant => $word,)* })
            }
        }

        impl core::str::FromStr for $name {
            type Err = $crate::SyntaxError;

            fn from_str(word: &str) -> Result<Self, Self::Err> {
                match word {
                    $($word => Ok(Self::$variant),)*
                    _ => Err($crate::SyntaxError),
                }
            }
        }
    };
}

/// Defines a struct of `key=value` fields, each with the value it has when left out.
macro_rules! record {
    ($(#[$doc:meta])* $name:ident {
        $($(#[$field_doc:meta])* $field:ident: $type:ty = $default:expr,)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $name { $($(#[$field_doc])* pub $field: $type,)* }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default,)* }
            }
        }

        impl $crate::syntax::Payload<'_> for $name {
            fn parse(text: &str, style: &$crate::syntax::Style) -> Result<Self, $crate::SyntaxError> {
                let mut record = Self::default();
                for field in text.split_terminator(style.separator) {
                    match field.split_once('=') {
                        $(Some((stringify!($field), value)) => {
                            record.$field = value.parse().map_err(|_| $crate::SyntaxError)?;
                        })*
                        _ => return Err($crate::SyntaxError),
                    }
                }
                Ok(record)
            }

            fn write(
                &self,
                f: &mut core::fmt::Formatter<'_>,
                style: &$crate::syntax::Style,
            ) -> core::fmt::Result {
                $(if style.writes_defaults || self.$field != Self::default().$field {
                    write!(f, "{}{}={}", style.separator, stringify!($field), self.$field)?;
                })*
                Ok(())
            }
        }
    };
}

/// Defines an enum of named messages, in three groups: with a record of the message's own name,
/// with a payload that is defined elsewhere, and with none.
macro_rules! messages {
    ($(#[$doc:meta])* $name:ident $(<$text:lifetime>)? in $style:ident {
        $($(#[$own_doc:meta])* $own:ident = $own_word:literal { $($fields:tt)* })*
    } {
        $($(#[$full_doc:meta])* $full:ident($payload:ty) = $full_word:literal,)*
    } {
        $($(#[$empty_doc:meta])* $empty:ident = $empty_word:literal,)*
    }) => {
        $($crate::syntax::record! {
            #[doc = concat!("The fields of [`", stringify!($name), "::", stringify!($own), "`].")]
            $own { $($fields)* }
        })*

        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name $(<$text>)? {
            $($(#[$own_doc])* $own($own),)*
            $($(#[$full_doc])* $full($payload),)*
            $($(#[$empty_doc])* $empty,)*
        }

        impl $(<$text>)? $name $(<$text>)? {
            /// The inverse of `Display`.
            pub fn parse(text: & $($text)? str) -> Result<Self, $crate::SyntaxError> {
                use $crate::syntax::Payload;
                match text.split_once($style.separator).unwrap_or((text, "")) {
                    $(($own_word, rest) => Payload::parse(rest, &$style).map(Self::$own),)*
                    $(($full_word, rest) => Payload::parse(rest, &$style).map(Self::$full),)*
                    $(($empty_word, "") => Ok(Self::$empty),)*
                    _ => Err($crate::SyntaxError),
                }
            }
        }

        impl $(<$text>)? core::fmt::Display for $name $(<$text>)? {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                use $crate::syntax::write_message;
                match self {
                    $(Self::$own(record) => write_message(f, $own_word, record, &$style),)*
                    $(Self::$full(payload) => write_message(f, $full_word, payload, &$style),)*
                    $(Self::$empty => f.write_str($empty_word),)*
                }
            }
        }
    };
}

pub(crate) use {keywords, messages, record};
