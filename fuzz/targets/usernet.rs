//! See [`turnstile_fuzz::usernet`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| turnstile_fuzz::usernet(input));
