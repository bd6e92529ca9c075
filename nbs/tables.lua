-- On a phone, a table's rows are stacked. Each cell then needs its column's heading, which styles.css shows.
function Table(grid)
  local heading = grid.head.rows[1]
  if not heading or #heading.cells < 3 or not quarto.doc.is_format("html") then
    return
  end
  for _, body in ipairs(grid.bodies) do
    for _, row in ipairs(body.body) do
      for at, cell in ipairs(row.cells) do
        cell.attr.attributes["data-heading"] = pandoc.utils.stringify(heading.cells[at].contents)
      end
    end
  end
  return grid
end
