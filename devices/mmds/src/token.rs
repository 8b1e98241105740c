//! Session tokens. Each is its own expiry and a MAC of that, so the host keeps nothing for it.

use std::io;
use std::time::Instant;

use rustix::rand::{GetRandomFlags, getrandom};
use siphasher::sip128::SipHasher24;

const EXPIRY_DIGITS: usize = 16;

/// Makes and checks tokens. No snapshot holds the key, so a restored VM honours no earlier token.
#[derive(Clone, Copy)]
pub(crate) struct TokenKey {
    key: [u8; 16],
    /// Expiries count nanoseconds from here, and so tell the guest nothing of the host's uptime.
    origin: Instant,
}

impl TokenKey {
    pub(crate) fn random() -> io::Result<Self> {
        Ok(Self { key: random_bytes()?, origin: Instant::now() })
    }

    pub(crate) fn issue(&self, expiry: Instant) -> String {
        self.sign(self.nanos(expiry))
    }

    pub(crate) fn is_valid(&self, token: &str, now: Instant) -> bool {
        let digits = token.get(..EXPIRY_DIGITS).unwrap_or_default();
        let Ok(expiry) = u64::from_str_radix(digits, 16) else { return false };
        is_same_secret(token, &self.sign(expiry)) && self.nanos(now) < expiry
    }

    fn sign(&self, expiry: u64) -> String {
        let mac = SipHasher24::new_with_key(&self.key).hash(&expiry.to_le_bytes()).as_u128();
        format!("{expiry:0EXPIRY_DIGITS$x}{mac:032x}")
    }

    fn nanos(&self, time: Instant) -> u64 {
        (time - self.origin).as_nanos().try_into().unwrap_or(u64::MAX)
    }
}

/// The time that this takes does not tell where the two differ.
fn is_same_secret(one: &str, other: &str) -> bool {
    let mut difference = 0;
    for (left, right) in one.bytes().zip(other.bytes()) {
        difference = std::hint::black_box(difference | (left ^ right));
    }
    one.len() == other.len() && difference == 0
}

/// The kernel never cuts a request of up to 256 bytes short.
pub(crate) fn random_bytes<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(bytes)
}
