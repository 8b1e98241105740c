//! What all panels share.

use plotters::style::RGBColor;

pub const WIDTH: u32 = 380;

/// Okabe and Ito's, which the colour-blind can tell apart, and then others that show on white and on black.
pub const COLOURS: [RGBColor; 10] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(204, 121, 167),
    RGBColor(0, 158, 115),
    RGBColor(213, 94, 0),
    RGBColor(86, 180, 233),
    RGBColor(170, 170, 170),
    RGBColor(140, 86, 75),
    RGBColor(136, 94, 214),
    RGBColor(160, 170, 30),
];
