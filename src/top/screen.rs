//! The interactive screen: keys in, lines out.

use std::io::{self, Write};
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{iter, thread};

use crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use crossterm::style::{Attribute, Print, SetAttribute};
use crossterm::terminal::{self, Clear, ClearType, EnterAlternateScreen, LeaveAlternateScreen};
use crossterm::{cursor, execute, queue};
use turnstile_sys as sys;

use super::view;
use super::watcher::{Reading, Watcher};
use crate::output::printable;
use crate::signals::{Listener, Signals};
use crate::threads;
use crate::units::counted;

enum Update {
    Readings(Vec<Reading>),
    Terminal(Event),
    Quit,
}

struct State {
    readings: Vec<Reading>,
    /// The selection is an ID, so that it stays on its VM when the order changes.
    selected: Option<String>,
    sort: usize,
}

/// Gives the terminal back when dropped.
struct FullScreen;

pub fn run(interval: Duration) -> io::Result<()> {
    let (sender, updates) = mpsc::channel();
    let signals = Signals::take_over()?;
    let _screen = FullScreen::enter()?;
    let listener = signals.listen(Listener::clone);
    signals.before_forced_exit(|| drop(FullScreen));
    feed(&sender, move || listener.next().ok().map(|_| Update::Quit))?;
    feed(&sender, || event::read().ok().map(Update::Terminal))?;
    let mut watcher = Watcher::default();
    let mut pause = Duration::ZERO;
    // The ID of the VM whose details are on the screen.
    let shown = Arc::new(Mutex::new(None::<String>));
    let shown_for_reader = Arc::clone(&shown);
    feed(&sender, move || {
        thread::sleep(std::mem::replace(&mut pause, interval));
        let shown = sys::lock(&shown_for_reader).clone();
        Some(Update::Readings(watcher.read(shown.as_deref())))
    })?;

    let mut state = State { readings: Vec::new(), selected: None, sort: view::DEFAULT_SORT };
    for update in updates {
        match update {
            Update::Readings(readings) => state.readings = readings,
            Update::Terminal(Event::Key(key)) if !is_quit(key) => state.press(key.code),
            Update::Terminal(Event::Key(_)) | Update::Quit => break,
            Update::Terminal(_) => {}
        }
        view::sort(&mut state.readings, state.sort);
        *sys::lock(&shown) = state.readings.get(state.position()).map(|it| it.id.clone());
        state.draw()?;
    }
    Ok(())
}

/// Sends updates from a thread of their own, and quits when there are no more.
fn feed(
    sender: &Sender<Update>,
    next: impl FnMut() -> Option<Update> + Send + 'static,
) -> io::Result<()> {
    let sender = sender.clone();
    threads::spawn("updates", move || {
        for update in iter::from_fn(next).chain([Update::Quit]) {
            if sender.send(update).is_err() {
                break;
            }
        }
    })?;
    Ok(())
}

fn is_quit(key: KeyEvent) -> bool {
    let is_interrupt = key.code == KeyCode::Char('c') && key.modifiers == KeyModifiers::CONTROL;
    is_interrupt || matches!(key.code, KeyCode::Char('q') | KeyCode::Esc | KeyCode::F(10))
}

impl State {
    fn position(&self) -> usize {
        let is_selected = |reading: &Reading| Some(&reading.id) == self.selected.as_ref();
        self.readings.iter().position(is_selected).unwrap_or(0)
    }

    fn press(&mut self, key: KeyCode) {
        let position = self.position();
        let columns = view::COLUMNS.len();
        let mut select = |position: usize| {
            if let Some(reading) = self.readings.get(position) {
                self.selected = Some(reading.id.clone());
            }
        };
        match key {
            KeyCode::Up | KeyCode::Char('k') => select(position.saturating_sub(1)),
            KeyCode::Down | KeyCode::Char('j') => select(position + 1),
            KeyCode::Right | KeyCode::Char('>') => self.sort = (self.sort + 1) % columns,
            KeyCode::Left | KeyCode::Char('<') => self.sort = (self.sort + columns - 1) % columns,
            _ => {}
        }
    }

    /// The list scrolls within the upper half, and the selected VM's details follow it.
    fn lines(&self, height: usize) -> Vec<(Attribute, String)> {
        let count = counted(self.readings.len() as u64, "VM");
        let sort = view::COLUMNS[self.sort].title;
        let heading = format!("turnstile top: {count}, by {sort}    ↑↓ select  ←→ sort  q quit");
        let mut overview = view::overview(&self.readings);
        let mut lines = vec![(Attribute::Reset, heading), (Attribute::Bold, overview.remove(0))];

        let position = self.position();
        let room = (height / 2).max(1);
        let first_visible = (position + 1).saturating_sub(room);
        for (index, line) in overview.into_iter().enumerate().skip(first_visible).take(room) {
            let is_selected = index == position && !self.readings.is_empty();
            lines.push((if is_selected { Attribute::Reverse } else { Attribute::Reset }, line));
        }
        for line in self.readings.get(position).map(view::details).unwrap_or_default() {
            let is_title = !line.starts_with(' ');
            lines.push((if is_title { Attribute::Bold } else { Attribute::Reset }, line));
        }
        lines
    }

    fn draw(&self) -> io::Result<()> {
        let (width, height) =
            terminal::size().ok().filter(|size| size.0 > 0 && size.1 > 0).unwrap_or((80, 24));
        let mut lines = self.lines(height.into()).into_iter();
        let mut frame = Vec::new();
        for row in 0..height {
            let (style, line) = lines.next().unwrap_or((Attribute::Reset, String::new()));
            let line: String = printable(&line).chars().take(width.into()).collect();
            queue!(frame, cursor::MoveTo(0, row), Clear(ClearType::CurrentLine))?;
            queue!(frame, SetAttribute(style), Print(line), SetAttribute(Attribute::Reset))?;
        }
        io::stdout().write_all(&frame).and_then(|()| io::stdout().flush())
    }
}

impl FullScreen {
    fn enter() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let screen = Self;
        execute!(io::stdout(), EnterAlternateScreen, cursor::Hide).map(|()| screen)
    }
}

impl Drop for FullScreen {
    fn drop(&mut self) {
        // These fail only if the terminal is gone.
        let _ = execute!(io::stdout(), cursor::Show, LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
    }
}
