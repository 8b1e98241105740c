//! Requests to one repository, with the authentication that its registry asks for.
//!
//! Tokens follow the distribution project's "Token Authentication Specification" and its "OAuth2
//! Token Authentication".

use std::sync::{Mutex, PoisonError};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;
use ureq::http::Uri;

use super::challenge::{self, Challenge};
use super::credentials::{self, Credentials};
use super::retry::Failure;
use super::transport::{Response, Transport};
use super::url;
use crate::error::{Error, Result};

const MAX_TOKEN_LEN: u64 = 1 << 20;
/// A token that another thread has fetched may itself expire before it is used.
const MAX_LOGINS: usize = 2;

pub(super) struct Client {
    transport: Transport,
    repository: String,
    session: Mutex<Session>,
}

#[derive(Default)]
struct Session {
    /// Looked up when the registry first asks, since a helper may be slow or ask the user.
    credentials: Option<Credentials>,
    authorization: Option<String>,
}

#[derive(Deserialize)]
struct TokenAnswer {
    token: Option<String>,
    access_token: Option<String>,
}

impl Client {
    /// As in Docker, a registry on loopback that does not speak TLS is spoken to in plain HTTP.
    pub(super) fn new(base: Uri, repository: &str) -> Result<Self> {
        let mut transport = Transport::new(base)?;
        let base = &transport.base;
        if url::is_loopback(base) && url::is_https(base) && !transport.speaks_tls()? {
            let plain = base.to_string().replacen("https", "http", 1);
            transport.base = plain.parse().map_err(Error::origin)?;
        }
        Ok(Self { transport, repository: repository.into(), session: Mutex::default() })
    }

    /// Gets `path` below the repository, once. A success has the status 200, 206 or 416.
    pub(super) fn get(&self, path: &str, headers: &[(&str, &str)]) -> Result<Response, Failure> {
        let base = self.transport.base.to_string();
        let target = format!("{}/v2/{}/{path}", base.trim_end_matches('/'), self.repository);
        let target: Uri = target.parse().map_err(Error::origin)?;
        let mut authorization = self.session().authorization.clone();
        let mut logins = 0;
        loop {
            let response = self.transport.send(&target, headers, authorization.as_deref(), None)?;
            match response.status() {
                200 | 206 | 416 => return Ok(response),
                // A challenge from a host that the registry redirects to gets no credentials.
                401 if logins < MAX_LOGINS && url::is_same_origin(&target, &response.url) => {
                    logins += 1;
                    authorization = self.log_in(&response, authorization.as_deref())?;
                    if authorization.is_some() {
                        continue;
                    }
                }
                _ => {}
            }
            let advice = self.advice(self.session().credentials.as_ref());
            return Err(response.into_failure(&advice));
        }
    }

    fn session(&self) -> std::sync::MutexGuard<'_, Session> {
        self.session.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn advice(&self, credentials: Option<&Credentials>) -> String {
        let host = url::authority(&self.transport.base);
        let login = match host {
            "registry-1.docker.io" => "`docker login`".into(),
            _ => format!("`docker login {host}`"),
        };
        match credentials {
            None | Some(Credentials::Anonymous) => {
                format!("the repository does not exist, or needs {login}")
            }
            _ => {
                format!("the repository does not exist, or the credentials from {login} are wrong")
            }
        }
    }

    /// Answers the challenge in `response`, which has refused `refused`, if there is a way.
    fn log_in(
        &self,
        response: &Response,
        refused: Option<&str>,
    ) -> Result<Option<String>, Failure> {
        let mut session = self.session();
        if session.authorization.as_deref() != refused {
            return Ok(session.authorization.clone());
        }
        let credentials = match &session.credentials {
            Some(credentials) => credentials.clone(),
            None => credentials::find(url::authority(&self.transport.base))?,
        };
        session.credentials = Some(credentials.clone());

        let headers = response.http.headers().get_all("www-authenticate");
        let headers = headers.iter().filter_map(|value| value.to_str().ok());
        let challenges: Vec<_> = headers.flat_map(challenge::parse).collect();
        let bearer = challenges.iter().find(|challenge| challenge.scheme == "bearer");
        session.authorization = match (bearer, &credentials) {
            (Some(_), Credentials::RegistryToken(token)) => Some(format!("Bearer {token}")),
            (Some(bearer), _) => {
                Some(format!("Bearer {}", self.fetch_token(bearer, &credentials)?))
            }
            (None, _) => basic(&credentials),
        };
        Ok(session.authorization.clone())
    }

    fn fetch_token(
        &self,
        bearer: &Challenge,
        credentials: &Credentials,
    ) -> Result<String, Failure> {
        let realm = bearer.parameters.get("realm").map_or("", String::as_str);
        let parse = |text: &str| {
            url::parse(text).ok_or_else(|| {
                Error::origin(format_args!("the registry's token service {realm:?} is no URL"))
            })
        };
        log::debug!("asking {realm:?} for a token for {}", self.repository);
        let own_scope = format!("repository:{}:pull", self.repository);
        // A mirror may know the repository by another name.
        let scope = bearer.parameters.get("scope").unwrap_or(&own_scope);
        let mut fields = vec![("scope", scope.as_str())];
        if let Some(service) = bearer.parameters.get("service") {
            fields.push(("service", service));
        }
        let response = if let Credentials::IdentityToken(token) = credentials {
            fields.push(("grant_type", "refresh_token"));
            fields.push(("refresh_token", token));
            fields.push(("client_id", "turnstile"));
            self.transport.send(&parse(realm)?, &[], None, Some(&url::encode(&fields)))?
        } else {
            if let Credentials::Password { user, .. } = credentials {
                fields.push(("account", user));
            }
            let separator = if realm.contains('?') { '&' } else { '?' };
            let target = parse(&format!("{realm}{separator}{}", url::encode(&fields)))?;
            self.transport.send(&target, &[], basic(credentials).as_deref(), None)?
        };
        if response.status() != 200 {
            return Err(response.into_failure(&self.advice(Some(credentials))));
        }
        let answer = serde_json::from_slice(&response.into_bytes(MAX_TOKEN_LEN)?);
        if let Ok(TokenAnswer { token, access_token }) = answer
            && let Some(token) = token.into_iter().chain(access_token).find(|one| !one.is_empty())
        {
            return Ok(token);
        }
        Err(Error::origin(format_args!("the token service {realm} gave no token")).into())
    }
}

fn basic(credentials: &Credentials) -> Option<String> {
    let Credentials::Password { user, password } = credentials else {
        return None;
    };
    Some(format!("Basic {}", STANDARD.encode(format!("{user}:{password}"))))
}
