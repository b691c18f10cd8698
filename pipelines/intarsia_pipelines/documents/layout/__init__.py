"""From a page's words to its blocks, by their places and fonts alone. Start with `page.lay_out`."""
