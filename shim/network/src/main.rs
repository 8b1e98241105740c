//! The CNI plug-in. See `docs/pods.md`.

fn main() -> std::process::ExitCode {
    turnstile_pod_network::cni::run()
}
