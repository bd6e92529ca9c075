-- The site has no public address, so in the README a link to a page leads to its notebook.
function Link(link)
  local page = link.target:match("^%.?/([^#]+)%.html") or link.target:match("^%.?/([^#]+)%.ipynb")
  if page and quarto.doc.is_format("gfm") then
    link.target = "nbs/" .. page .. ".ipynb"
    return link
  end
end
