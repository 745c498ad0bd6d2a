//! Prints the area of a shape with as many rows as there are words on the command line.

fn main() {
    let rows = std::env::args().count() as u32;
    println!("{}", shapes::area(shapes::Shape { rows, columns: 7 }));
}
