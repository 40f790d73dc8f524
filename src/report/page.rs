//! Renders the report's HTML. maud escapes every value that is spliced in, so users' text cannot become markup.

use base64::prelude::*;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::Section;

/// Renders the page. `images` holds the PNG of each of the sections' figures, in order.
pub(crate) fn page(name: &str, sections: &[Section], images: &[Vec<u8>]) -> Markup {
    let mut images = images.iter().map(|png| format!("data:image/png;base64,{}", BASE64_STANDARD.encode(png)));
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                link rel="icon" href="data:,";
                title { (name) " · psistream" }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                h1 { (name) }
                nav { @for (index, section) in sections.iter().enumerate() { a href={ "#s" (index) } { (section.title) } } }
                @for (index, section) in sections.iter().enumerate() {
                    section id={ "s" (index) } {
                        h2 { (section.title) }
                        p { (section.text) }
                        div.figures.maps[section.figures.iter().all(|figure| figure.is_map())] {
                            @for figure in &section.figures {
                                img src=[images.next()] alt=(figure.title) title={ "report/" (figure.name) ".png" };
                            }
                        }
                        @if let Some(table) = &section.table { div.table { (table) } }
                    }
                }
                footer { "psistream " (crate::VERSION) ". Each figure is also a file in report/." }
            }
        }
    }
}

/// Renders a table. Each row is a CSS class and the row's cells.
pub(crate) fn table(header: &[&str], rows: impl IntoIterator<Item = (&'static str, Vec<String>)>) -> Markup {
    html! {
        table {
            thead { tr { @for name in header { th { (name) } } } }
            tbody { @for (class, cells) in rows { tr class=(class) { @for cell in cells { td { (cell) } } } } }
        }
    }
}
