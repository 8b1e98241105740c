//! OCI images for Turnstile: pulls them, and keeps each as one erofs file.
