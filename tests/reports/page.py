"""Reading the page in a browser."""


def row(page, pane, text):
    return page.locator(f"#{pane} .row").filter(has_text=text).first


def marked(page, pane, mark):
    return page.locator(f"#{pane} .row.{mark}").all_text_contents()


def details(page):
    return page.inner_text("#details")


def listed(page, heading):
    return (
        page.locator(f"#details .list[aria-label^='{heading}']").first.locator("button").all_text_contents()
    )
