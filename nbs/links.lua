-- nbdev links any name in backticks that the package defines, so an argument such as `on_gpu` would lead to some
-- private function. Only public names keep their links.
local init = assert(io.open(quarto.project.directory .. "/../tensorkit/__init__.py"))
local public = init:read("a"):match("__all__ = (%b[])")
init:close()

local function is_made_by_nbdev(link)
  return #link.content == 1 and link.content[1].t == "Code" and link.target:match("%.html#")
end

-- nbdev also links a name that is the text of a link already, which would show as raw Markdown.
local function is_linked_twice(link)
  local last = link.content[#link.content]
  return #link.content == 3 and link.content[2].t == "Code" and last.t == "Str" and last.text:match("^%]%(")
end

function Link(link)
  if is_linked_twice(link) then
    link.content = {link.content[2]}
    return link
  end
  if is_made_by_nbdev(link) and not public:find('"' .. link.content[1].text:match("^[%w_]*") .. '"', 1, true) then
    return link.content
  end
  -- The site has no public address, so in the README a link to a page leads to its notebook.
  local page = link.target:match("^%.?/?([%w_/]+)%.html") or link.target:match("^%.?/?([%w_/]+)%.ipynb")
  if page and quarto.doc.is_format("gfm") then
    link.target = "nbs/" .. page .. ".ipynb"
    return link
  end
end

local OTHERS = {GPyTorch = true, BoTorch = true, Pyro = true, fastai = true, torch = true, NumPy = true}
local JOINS = {[","] = true, ["and"] = true, ["or"] = true, own = true}

-- In "GPyTorch's `Interval` and `Positive`", the names are not ours.
function Inlines(inlines)
  local is_theirs = false
  for at, inline in ipairs(inlines) do
    if inline.t == "Link" and is_theirs and is_made_by_nbdev(inline) then
      inlines[at] = inline.content[1]
    elseif inline.t == "Str" then
      local owner = inline.text:match("(%a+)'s$")
      is_theirs = OTHERS[owner] or (is_theirs and JOINS[inline.text])
    end
  end
  return inlines
end
