project:
  type: website

format:
  html:
    theme: [cosmo, theme.scss]
    css: styles.css
    toc: true
    html-math-method: mathml
    code-overflow: wrap
    grid: {body-width: 1000px, sidebar-width: 230px, margin-width: 150px, gutter-width: 1rem}

# Quotes stay straight, since most are those of a string that a reader may copy.
from: markdown-smart
filters:
  - links.lua
  - {at: post-quarto, path: tables.lua} # Quarto rebuilds a table that has a link, and would drop the attributes

website:
  favicon: favicon.svg
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 1

metadata-files: [nbdev.yml, sidebar.yml]
