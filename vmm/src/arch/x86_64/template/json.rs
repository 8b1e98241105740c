//! How a template spells its values. Serde does not say which key a bad value has, so each key has a
//! reader here that does.

use std::fmt::Display;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serializer};

use super::{Bitmap, Capability, LeafModifier, MsrModifier, Register, RegisterModifier};

/// Defines a function with the name of each key, which reads its value.
macro_rules! readers {
    ($($key:ident: $value:ty = $read:ident;)*) => {$(
        pub(super) fn $key<'de, D: Deserializer<'de>>(json: D) -> Result<$value, D::Error> {
            $read(json).map_err(|error| at(stringify!($key), error))
        }
    )*};
}

readers! {
    cpuid_modifiers: Vec<LeafModifier> = read_plain;
    leaf: u32 = read_number;
    subleaf: u32 = read_number;
    flags: u32 = read_plain;
    modifiers: Vec<RegisterModifier> = read_plain;
    register: Register = read_plain;
    msr_modifiers: Vec<MsrModifier> = read_plain;
    addr: u32 = read_number;
}

fn at<E: Error>(key: &str, problem: impl Display) -> E {
    E::custom(format_args!("{key}: {problem}"))
}

fn read_plain<'de, D: Deserializer<'de>, T: Deserialize<'de>>(json: D) -> Result<T, D::Error> {
    T::deserialize(json)
}

fn read_number<'de, D: Deserializer<'de>>(json: D) -> Result<u32, D::Error> {
    let text = String::deserialize(json)?;
    let number = match text.split_at_checked(2) {
        Some(("0x", digits)) => u32::from_str_radix(digits, 16).ok(),
        Some(("0b", digits)) => u32::from_str_radix(digits, 2).ok(),
        _ => None,
    };
    number.ok_or_else(|| {
        Error::custom(format_args!("{text:?} is no 32-bit number that starts with 0x or 0b"))
    })
}

pub(super) fn write_number<S: Serializer>(number: &u32, json: S) -> Result<S::Ok, S::Error> {
    json.collect_str(&format_args!("{number:#x}"))
}

/// A character for each bit, the lowest last: `0` clears it, `1` sets it and `x` leaves it.
pub(super) mod bitmap {
    use super::*;

    pub(in super::super) fn deserialize<'de, D: Deserializer<'de>, const BITS: u32>(
        json: D,
    ) -> Result<Bitmap<BITS>, D::Error> {
        let text = String::deserialize(json).map_err(|error| at("bitmap", error))?;
        let digits = text.strip_prefix("0b").unwrap_or(&text).chars().filter(|it| *it != '_');
        let mut bitmap = Bitmap::default();
        for (bit, digit) in (0..).zip(digits.rev()) {
            if bit == BITS {
                return Err(at("bitmap", format_args!("{text:?} has over {BITS} bits")));
            }
            if !matches!(digit, '0' | '1' | 'x') {
                return Err(at("bitmap", format_args!("{digit:?} is none of 0, 1, x and _")));
            }
            bitmap.mask |= u64::from(digit != 'x') << bit;
            bitmap.value |= u64::from(digit == '1') << bit;
        }
        Ok(bitmap)
    }

    pub(in super::super) fn serialize<S: Serializer, const BITS: u32>(
        bitmap: &Bitmap<BITS>,
        json: S,
    ) -> Result<S::Ok, S::Error> {
        let mut text = String::from("0b");
        for bit in (0..BITS).rev() {
            text.push(match (bitmap.mask >> bit & 1, bitmap.value >> bit & 1) {
                (0, _) => 'x',
                (_, 0) => '0',
                _ => '1',
            });
        }
        json.serialize_str(&text)
    }
}

/// Decimal numbers in strings, with `!` before one that is not required.
pub(super) mod kvm_capabilities {
    use super::*;

    const KEY: &str = "kvm_capabilities";

    pub(in super::super) fn deserialize<'de, D: Deserializer<'de>>(
        json: D,
    ) -> Result<Vec<Capability>, D::Error> {
        let mut capabilities = Vec::new();
        for text in Vec::<String>::deserialize(json).map_err(|error| at(KEY, error))? {
            let Ok(number) = text.strip_prefix('!').unwrap_or(&text).parse() else {
                return Err(at(KEY, format_args!("{text:?} is not like \"7\" or \"!7\"")));
            };
            capabilities.push(Capability { number, is_required: !text.starts_with('!') });
        }
        Ok(capabilities)
    }

    pub(in super::super) fn serialize<S: Serializer>(
        capabilities: &[Capability],
        json: S,
    ) -> Result<S::Ok, S::Error> {
        json.collect_seq(capabilities.iter().map(|capability| {
            format!("{}{}", if capability.is_required { "" } else { "!" }, capability.number)
        }))
    }
}
